"""`LocalSGD`. The oracles are a simulation of all ranks in plain PyTorch, Accelerate, and the uninterrupted run."""

import copy
import pickle

import documented
import loops
import pytest
import ranks
import torch
from torch import nn
from torch.utils.data import DataLoader

import paceline
from paceline import CheckpointWarning, ConfigurationError, LocalSGD, ReplicaError, ResumeWarning

BATCHES = 7


def plain_job():
    torch.manual_seed(0)
    return loops.network(noisy=False), DataLoader(loops.Points(BATCHES * 6, jitter=0), 2)


def train(library, local_sgd_class, **options):
    accelerator = library.Accelerator(cpu=True, **options)
    model, loader = plain_job()
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01), loader)
    seen = []
    with local_sgd_class(accelerator, model, local_sgd_steps=3) as local_sgd:
        for inputs, targets in loader:
            with accelerator.accumulate(model):
                accelerator.backward((model(inputs) - targets).square().mean())
                optimizer.step()
                optimizer.zero_grad()
            local_sgd.step()
            seen.append(loops.flat(model))
    return torch.stack([*seen, loops.flat(model)])


def simulated():
    """Each of three ranks' weights after each step, and at the end."""
    model, loader = plain_job()
    replicas = [copy.deepcopy(model) for _ in range(3)]
    optimizers = [torch.optim.AdamW(replica.parameters(), 0.01) for replica in replicas]
    batches = iter(loader)
    seen = []
    for step in range(1, BATCHES + 2):
        for replica, optimizer, (inputs, targets) in zip(replicas, optimizers, batches, strict=False):
            (replica(inputs) - targets).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        if step % 3 == 0 or step > BATCHES:
            mean = torch.stack(list(map(loops.flat, replicas))).mean(0)
            for replica in replicas:
                nn.utils.vector_to_parameters(mean.clone(), replica.parameters())
        seen.append(torch.stack(list(map(loops.flat, replicas))))
    return torch.stack(seen, dim=1)


def test_ranks_train_apart_and_take_their_mean_every_few_steps(reused_ranks):
    got = torch.stack(reused_ranks.run(3, lambda: train(paceline, LocalSGD)))
    torch.testing.assert_close(got, simulated(), atol=1e-5, rtol=0)
    assert [step for step in range(BATCHES + 1) if torch.equal(got[0, step], got[2, step])] == [2, 5, 7]


def test_weights_are_accelerates_bit_for_bit_under_accumulation(reused_ranks):
    def work():
        import accelerate.local_sgd

        ours = train(paceline, LocalSGD, gradient_accumulation_steps=2)
        return torch.equal(ours, train(accelerate, accelerate.local_sgd.LocalSGD, gradient_accumulation_steps=2))

    assert reused_ranks.run(3, work) == [True] * 3


class Local(loops.Job):
    """Dropout, batch norm, shuffling and a schedule, with 5 batches in each epoch and an average after each third."""

    def __init__(self, seed=0, **settings):
        super().__init__(seed, length=45, **settings)

    def step(self, x, y):
        accelerator = self.accelerator
        overflows = accelerator.scaler is not None and accelerator.process_index == accelerator.updates == 1
        super().step(x, y * 1e9 if overflows else y)

    def block(self):
        return LocalSGD(self.accelerator, self.model, 3)

    def one_pass(self, local_sgd, pause):
        for x, y in self.train:
            self.step(x, y)
            local_sgd.step()
            pause()
        pause()

    def block_in_each_epoch(self, pause):
        for _ in self.accelerator.epochs(2):
            with self.block() as local_sgd:
                self.one_pass(local_sgd, pause)
            pause()

    def block_around_the_epochs(self, pause):
        with self.block() as local_sgd:
            for _ in self.accelerator.epochs(2):
                self.one_pass(local_sgd, pause)
        pause()

    def two_blocks_in_each_epoch(self, pause):
        for _ in self.accelerator.epochs(1):
            for _ in range(2):
                with self.block() as local_sgd:
                    self.one_pass(local_sgd, pause)

    def block_in_each_lap(self, pause):
        while self.accelerator.updates < 10:
            with self.block() as local_sgd:
                self.one_pass(local_sgd, pause)

    def block_around_the_laps(self, pause):
        with self.block() as local_sgd:
            while self.accelerator.updates < 10:
                self.one_pass(local_sgd, pause)

    def step_in_each_epoch(self, pause):
        with LocalSGD(self.accelerator, self.model, 2) as local_sgd:
            for _ in self.accelerator.epochs(3):
                for x, y in self.train:
                    self.step(x, y)
                    pause()
                local_sgd.step()

    def step_in_each_lap(self, pause):
        with LocalSGD(self.accelerator, self.model, 2) as local_sgd:
            for _ in self.accelerator.epochs(1):
                for _ in range(3):
                    for x, y in self.train:
                        self.step(x, y)
                    pause()
                    local_sgd.step()
                    pause()


FP16 = {"mixed_precision": "fp16", "kwargs_handlers": [paceline.GradScalerKwargs(2.0**8, growth_interval=2)]}
SHAPES = {
    "block_in_each_epoch": ({}, [0, 2, 3, 4, 5, 6, 7, 11, 12, 13]),
    "block_in_each_epoch, accumulating": ({"gradient_accumulation_steps": 2}, [0, 3]),
    "block_in_each_epoch, fp16": (FP16, [3, 8]),
    "block_around_the_epochs": ({}, [3, 4, 5, 11, 12]),
    "two_blocks_in_each_epoch": ({}, [5, 6, 7]),
    "block_in_each_lap": ({}, [3, 5, 7]),
    "block_around_the_laps": ({}, [5, 7]),
    "step_in_each_epoch": ({}, [4, 6]),
    "step_in_each_lap": ({}, [0, 1, 3]),
}


def check_resumes(folder, shape):
    options, stops = SHAPES[shape]
    run = getattr(Local, shape.partition(",")[0])
    whole = Local(**options)
    calls = iter(range(100))
    run(whole, lambda: (call := next(calls)) in stops and whole.accelerator.save_state(folder / str(call)))
    for stop in stops:
        resumed = Local(seed=1, **options)
        resumed.accelerator.resume(folder / str(stop))
        run(resumed, lambda: None)
        assert loops.digest(resumed.model) == loops.digest(whole.model), stop
    return whole.scheduler.last_epoch


@pytest.mark.parametrize("shape", SHAPES)
def test_resume_is_exact_between_the_averages(reused_ranks, tmp_path, shape):
    positions = reused_ranks.run(3, check_resumes, tmp_path, shape)
    assert (len(set(positions)) > 1) == ("fp16" in shape)  # There one rank has skipped a step.


@pytest.mark.gpu
def test_resume_is_exact_on_gpus(tmp_path):
    ranks.on_gpus(check_resumes, tmp_path, "block_in_each_epoch")


def test_teacher_that_follows_each_ranks_weights_resumes_exactly(reused_ranks, tmp_path):
    def start():
        accelerator = paceline.Accelerator(cpu=True, project_dir=tmp_path)
        model, loader = plain_job()
        teacher = copy.deepcopy(model).requires_grad_(False)
        return accelerator, *accelerator.prepare(model, teacher, torch.optim.SGD(model.parameters(), 0.1), loader)

    def run():
        accelerator, model, teacher, optimizer, loader = start()
        accelerator.resume()
        with LocalSGD(accelerator, model, 2) as local_sgd:
            for inputs, targets in accelerator.steps(loader, 7):
                accelerator.backward((model(inputs) - targets - teacher(inputs)).square().mean())
                optimizer.step()
                optimizer.zero_grad()
                for average, weight in zip(teacher.parameters(), model.parameters(), strict=True):
                    average.lerp_(weight.detach(), 0.5)
                local_sgd.step()
                accelerator.checkpoint(every=4)
        accelerator.end_training()
        return loops.digest(model), loops.digest(teacher)

    whole = reused_ranks.run(2, run)
    assert whole[0][1] != whole[1][1]
    assert reused_ranks.run(2, run) == whole
    accelerator, *_ = start()
    with pytest.warns(ResumeWarning, match="main one's copy of the weights that are never averaged, such as 1"):
        accelerator.resume()


def test_scheduler_that_follows_each_ranks_loss_resumes_exactly(reused_ranks, tmp_path):
    def run():
        accelerator = paceline.Accelerator(cpu=True, project_dir=tmp_path, step_scheduler_with_optimizer=False)
        model, loader = plain_job()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
        accelerator.resume()
        with LocalSGD(accelerator, model, 2) as local_sgd:
            for inputs, targets in accelerator.steps(loader, 7):
                accelerator.backward((model(inputs) - targets).square().mean())
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step(10 * (accelerator.process_index + 1) - accelerator.updates)  # Each rank's loss falls.
                local_sgd.step()
                accelerator.checkpoint(every=4)
        accelerator.end_training()
        return loops.digest(model)

    assert reused_ranks.run(2, run) == reused_ranks.run(2, run)


def test_other_number_of_processes_goes_on_from_the_mean_and_says_so(reused_ranks, tmp_path):
    def work():
        job = Local(project_dir=tmp_path)
        with job.block() as local_sgd:
            for x, y in job.accelerator.steps(job.train, 4):
                job.step(x, y)
                local_sgd.step()
                job.accelerator.checkpoint(every=4)
            weights = loops.flat(job.model)
        job.accelerator.end_training()
        return weights, next(iter(job.optimizer.state.values()))["exp_avg"]

    weights, moments = zip(*reused_ranks.run(3, work), strict=True)
    job = Local(seed=1, project_dir=tmp_path)
    with pytest.warns(ResumeWarning, match="ran on 3 processes.*mean of their weights and the main one's optimizer"):
        job.accelerator.resume()
    torch.testing.assert_close(loops.flat(job.model), torch.stack(weights).mean(0), atol=1e-6, rtol=0)
    assert torch.equal(next(iter(job.optimizer.state.values()))["exp_avg"], moments[0])
    job.block_around_the_epochs(lambda: None)
    assert job.accelerator.updates > 4


def test_another_model_stays_under_ddp_and_drift_is_found_once_the_block_is_left(reused_ranks):
    def work():
        job = Local(model=lambda: loops.network(noisy=False))
        other = job.accelerator.prepare(nn.Linear(6, 1))
        with job.block() as local_sgd:
            for x, y in job.train:
                job.step(x, y)
                job.accelerator.backward(other(x).sum())
                local_sgd.step()
            assert pickle.loads(pickle.dumps(local_sgd))._round.steps == 2
        with pytest.raises(ReplicaError):  # Each rank's optimizer has its own moments.
            for x, y in job.accelerator.steps(job.train, 20):
                job.step(x, y)
        return other.module.weight.grad

    first, *others = reused_ranks.run(3, work)
    assert all(torch.equal(first, gradient) for gradient in others)


def test_what_cannot_be_exact_is_refused_or_warned_of(reused_ranks, tmp_path):
    def work():
        faults = {
            "Leave out global_batch_size": {"global_batch_size": 9},
            "needs a whole model": {"fsdp_plugin": paceline.FullyShardedDataParallelPlugin()},
            "static_graph": {"kwargs_handlers": [paceline.DistributedDataParallelKwargs(static_graph=True)]},
        }
        for message, options in faults.items():
            with pytest.raises(ConfigurationError, match=message):
                Local(**options).block()
        job = Local()
        with pytest.raises(ConfigurationError, match="Prepare it first"):
            LocalSGD(job.accelerator, nn.Linear(1, 1), 2)
        with pytest.raises(ConfigurationError, match="local_sgd_steps=0"):
            LocalSGD(job.accelerator, job.model, 0)
        with pytest.raises(ConfigurationError, match="must be called inside"):
            job.block().step()
        with job.block() as local_sgd:
            with pytest.raises(ConfigurationError, match="inside a LocalSGD already"):
                job.block().__enter__()
            for x, y in job.accelerator.steps(job.train, 1):
                job.step(x, y)
                job.accelerator.save_state(tmp_path)
                with pytest.warns(CheckpointWarning, match="would miss the step"):
                    local_sgd.step()

    reused_ranks.run(3, work)


def test_survivors_know_at_once_that_no_rank_can_stand_in_for_another(tmp_path):
    def work():
        job = Local(project_dir=tmp_path)
        for x, y in job.accelerator.steps(job.train, 4):
            job.step(x, y)
            job.accelerator.checkpoint(every=100, on_failure=True)
        with job.block() as local_sgd:
            for x, y in job.accelerator.steps(job.train, 5):
                job.step(x, y)
                local_sgd.step()
                with pytest.warns(CheckpointWarning, match="cannot save this run when a process dies"):
                    job.accelerator.checkpoint(every=100)
        job.accelerator.end_training()

    ranks.run(2, work)


def test_disabled_one_leaves_ddp_at_work(reused_ranks):
    got = reused_ranks.run(3, lambda: train(paceline, lambda *args, **_: LocalSGD(*args, None, enabled=False)))
    assert torch.equal(got[0], got[1]) and not torch.equal(got[0][0], got[0][1])


def test_documented_example(reused_ranks):
    code, printed = documented.example("training.md", "Local SGD")
    assert reused_ranks.run(3, documented.printed_by, code) == [printed, "", ""]
