"""Training and saving on CUDA, alone and over NCCL."""

import pickle
import signal
import subprocess
import sys

import clients
import pytest
import ranks
import sharded
import torch
from launches import PREEMPTIBLE, Command, free_port, script
from loops import Job, digest, flat, network
from ranks import on_gpus
from sharded import Training
from test_resume import SETTINGS, assert_exact, resume_everywhere
from test_training import train

import paceline
from paceline import Accelerator, InitProcessGroupKwargs, PartialState, ProfileKwargs
from paceline.examples import train_language_model

pytestmark = pytest.mark.gpu
CLOSE = {"atol": 1e-4, "rtol": 1e-3, "check_device": False}


def test_each_rank_has_its_gpu_and_collectives_give_the_right_values_there():
    def work():
        accelerator, state = Accelerator(), PartialState()
        rank = state.process_index
        assert (state.backend, state.distributed_type) == ("nccl", "MULTI_GPU")
        assert state.device == torch.device("cuda", state.local_process_index)
        own = torch.tensor([rank, 10 * rank], device=state.device)
        gathered = accelerator.gather([own[None], own[0] == 1, own[:rank].bfloat16(), own.cpu()])
        assert [it.tolist() for it in gathered] == [
            [[0, 0], [1, 10], [2, 20]],
            [False, True, False],
            [1, 2, 20],
            [0, 0, 1, 10, 2, 20],
        ]
        assert [it.device for it in gathered] == [state.device] * 3 + [torch.device("cpu")]
        assert [accelerator.reduce(it, "max").tolist() for it in (own, own.cpu(), own > 10)] == [
            [2, 20],
            [2, 20],
            [False, True],
        ]
        assert paceline.broadcast(own.repeat(2, 1).t(), 2).tolist() == [[2, 2], [20, 20]]
        assert accelerator.pad_across_processes(own[:rank], 0, -1).tolist() == own[:rank].tolist() + [-1] * (2 - rank)
        assert [it["own"].tolist() for it in paceline.gather_object({"own": own})] == [[0, 0], [1, 10], [2, 20]]

    on_gpus(work)


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_accumulation_equals_plain_pytorch(backend):
    def work():
        handlers = [InitProcessGroupKwargs(backend)]
        return train(Accelerator(gradient_accumulation_steps=2, kwargs_handlers=handlers), 4, "norm")

    torch.testing.assert_close(on_gpus(work), [train(None, 24, "norm")] * 3, **CLOSE)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("name", SETTINGS)
def test_resume_at_every_step_is_bit_identical(tmp_path, name, size):
    assert_exact(on_gpus(resume_everywhere, tmp_path, SETTINGS[name], size=size))


def test_background_save_holds_its_moment(tmp_path):
    def work():
        job = Job(mixed_precision="fp16")
        job.fit(1)
        want = digest(job.model)
        job.accelerator.save_state(tmp_path, blocking=False)
        job.fit(2)
        job.accelerator.load_state(tmp_path)
        return digest(job.model) == digest(pickle.loads(pickle.dumps(job)).model) == want

    assert all(on_gpus(work))


def test_reproducible_run_has_the_same_bits_on_one_and_three_processes():
    def work():
        return Job(global_batch_size=21, reproducible=True, length=47, mixed_precision="bf16").fit()[0]

    assert on_gpus(work) == on_gpus(work, size=1) * 3


@pytest.mark.parametrize("saved_on_cpu", [False, True])
def test_checkpoint_moves_between_the_cpu_and_a_gpu(tmp_path, saved_on_cpu):
    def work():
        settings = {"model": lambda: network(noisy=False), "project_dir": tmp_path}
        first = Job(cpu=saved_on_cpu, **settings)
        first.fit(1)
        first.accelerator.checkpoint()
        first.fit(2)
        second = Job(seed=1, cpu=not saved_on_cpu, **settings)
        second.accelerator.resume()
        second.fit(2)
        torch.testing.assert_close(flat(second.model), flat(first.model), **CLOSE)

    on_gpus(work, size=1)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"mixed_precision": "bf16", "gradient_accumulation_steps": 2},
        {"global_batch_size": 9},
        {"global_batch_size": 9, "reproducible": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("size", [1, 2])
def test_host_never_waits_for_a_step(settings, size):
    def work():
        job = Job(**settings, model=lambda: network(noisy=False))
        job.fit(1)
        torch.cuda.set_sync_debug_mode("error")
        for x, y in job.train:
            job.step(x, y)
        torch.cuda.set_sync_debug_mode("default")

    on_gpus(work, size=size)


@pytest.mark.parametrize("fused", [False, True])
def test_fp16_equals_torchs_own_scaler(fused):
    def fit(accelerator):
        torch.manual_seed(0)
        model, scaler, skipped = network(noisy=False).cuda(), torch.amp.GradScaler(), []
        optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=fused)
        if accelerator:
            model, optimizer = accelerator.prepare(model, optimizer)
        for size in (1, 1e4, 1, 1, 1e4, 1):
            x = torch.randn(4, 6, device="cuda")
            if accelerator:
                accelerator.backward(model(x).square().mean() * size)
                optimizer.step()
                skipped.append(optimizer.step_was_skipped)
            else:
                with torch.autocast("cuda"):
                    output = model(x)
                scaler.scale(output.float().square().mean() * size).backward()
                before = scaler.get_scale()
                scaler.step(optimizer)
                scaler.update()
                skipped.append(scaler.get_scale() < before)
            optimizer.zero_grad()
        return flat(model).tolist(), skipped

    ours, plain = on_gpus(lambda: (fit(Accelerator(mixed_precision="fp16")), fit(None)), size=1)[0]
    assert ours == plain and len(set(plain[1])) == 2


def test_inductor_trains_like_plain_pytorch():
    got = on_gpus(lambda: train(Accelerator(dynamo_backend="inductor"), 24, "norm"), size=1)[0]
    torch.testing.assert_close(got, train(None, 24, "norm"), **CLOSE)


@pytest.mark.parametrize(
    ("size", "layout"),
    [(3, {}), (3, {"cpu_offload": True, "activation_checkpointing": True}), (4, (2, 2, 1)), (4, (1, 2, 2))],
    ids=str,
)
def test_sharded_training_equals_plain_pytorch_and_resumes(tmp_path, size, layout):
    def work():
        training = Training(layout, weighted=True, global_batch_size=12)
        result = training.fit()
        training.accelerator.save_state(tmp_path, blocking=False)
        later = training.fit(2)
        training.accelerator.load_state(tmp_path)
        loaded = sharded.weights(training.accelerator, training.model)
        torch.testing.assert_close([loaded, training.fit(2)], [result, later], atol=0, rtol=0)
        return result

    torch.testing.assert_close(on_gpus(work, size=size), [Training(weighted=True).fit()] * size, **CLOSE)


@pytest.mark.parametrize("mode", ["bf16", "fp16"])
def test_sharded_run_with_dropout_resumes_bit_for_bit(tmp_path, mode):
    def work():
        settings = {"noisy": True, "kind": torch.optim.AdamW, "mixed_precision": mode, "project_dir": tmp_path}
        first, second = Training({}, **settings), Training({}, seed=1, **settings)
        first.fit()
        first.accelerator.checkpoint()
        want = first.fit(2)
        first.accelerator.end_training()
        assert second.accelerator.resume()
        torch.testing.assert_close(second.fit(2), want, atol=0, rtol=0)

    on_gpus(work)


@pytest.mark.parametrize(
    ("size", "settings"),
    [(1, {"fp16": True}), (2, {"bf16": True}), (2, {"fsdp": True}), (2, {"lora": True})],
    ids=str,
)
def test_trainer_resumes_bit_for_bit(tmp_path, size, settings):
    def work():
        paceline.compat.activate()
        torch.use_deterministic_algorithms(True)
        return clients.check_resume(tmp_path, use_cpu=False, **settings)

    ends = on_gpus(work, size=size)
    torch.testing.assert_close(ends[0], ends[-1], atol=0, rtol=0)


def test_batch_size_shrinks_until_it_fits_the_gpu():
    def work():
        torch.cuda.set_per_process_memory_fraction(2**28 / torch.cuda.mem_get_info()[1])
        fit = paceline.find_executable_batch_size(lambda size: len(torch.empty(size, 2**18, device="cuda")), 400)
        return fit()

    assert on_gpus(work, size=1) == [234]  # The first of 400, 360, 324 and so on that is below 256 MB.


def test_profile_holds_kernels():
    def work():
        accelerator = Accelerator(kwargs_handlers=[ProfileKwargs(activities=["cpu", "cuda"])])
        with accelerator.profile() as profiler:
            torch.ones(8, device=accelerator.device).sum().item()
        return {it.device_type.name for it in profiler.events()}

    assert on_gpus(work, size=1) == [{"CPU", "CUDA"}]


def test_notebook_forks_processes_that_can_use_the_gpu():
    script = """if True:
        import paceline, torch
        def work():
            print(torch.ones(1, device=paceline.Accelerator().device).device.type, flush=True)
        paceline.notebook_launcher(work, max_restarts=1)
        torch.cuda.is_available()
        try:
            paceline.notebook_launcher(work, max_restarts=1)
        except paceline.ConfigurationError as error:
            print(error)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.startswith("cuda") and "Restart the notebook" in done.stdout, done.stdout + done.stderr


def test_uneven_ranks_stay_equal():
    def work():
        job = Job(length=22, model=lambda: network(noisy=False))
        with job.accelerator.join_uneven_inputs([job.model], even_batches=False):
            for x, y in job.train:
                job.step(x, y)
        return digest(job.model), job.optimizer.state_dict()["state"][0]["exp_avg"].tolist(), job.accelerator.updates

    first, *others = on_gpus(work)
    assert others == [first] * 2 and first[2] == 3


def test_debug_mode_trains_and_stops_at_a_mismatch():
    def work():
        job = Job()
        result = job.fit(1)
        with pytest.raises(RuntimeError, match="mismatch between collectives"):
            job.accelerator.reduce(torch.ones(1 + job.accelerator.process_index, device="cuda"))
        return result

    assert on_gpus(work, size=2, ACCELERATE_DEBUG_MODE=1) == on_gpus(lambda: Job().fit(1), size=2)


def test_launched_machines_save_on_a_signal_and_resume(tmp_path):
    def machine(rank):
        place = ["--num_machines=2", "--num_processes=2", f"--machine_rank={rank}", "--main_process_ip=127.0.0.1"]
        env = ranks.NCCL | {"NCCL_HOSTID": f"machine-{rank}"}
        return Command("launch", *place, f"--main_process_port={port}", job, tmp_path, env=env)

    def finish():
        resumed = Job(7, gradient_accumulation_steps=2, project_dir=tmp_path)
        assert resumed.accelerator.resume() and resumed.accelerator.updates >= 2
        epochs = resumed.accelerator.updates // 3 + 2
        return resumed.fit(epochs) == Job(0, gradient_accumulation_steps=2).fit(epochs)

    job, port = script(tmp_path, PREEMPTIBLE), free_port()
    with machine(0) as first, machine(1) as second:
        first.until(lambda: len(list(tmp_path.glob("?.pid/*"))) == 2)
        first.send_signal(signal.SIGTERM), second.send_signal(signal.SIGTERM)
        assert (first.wait(), second.wait()) == (75, 75), first.stderr + second.stderr
    assert on_gpus(finish, size=2) == [True, True]


def test_verify_finds_the_demos_script_exact(tmp_path):
    (tmp_path / "text").write_text("A short text, many times over. " * 1000)
    done = ranks.paceline("verify", train_language_model.__file__, tmp_path / "text", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


def test_draws_on_the_device_before_the_interrupted_loop_come_again(tmp_path):
    def train(stop=None):
        accelerator = Accelerator(project_dir=tmp_path)
        paceline.set_seed(0)
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loader = torch.utils.data.DataLoader(torch.rand(4, 1), shuffle=True)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        accelerator.resume()
        seen = []
        for _ in accelerator.epochs(2):
            scale = torch.rand((), device=accelerator.device)
            for batch in loader:
                noisy = batch * scale + torch.rand_like(batch)
                accelerator.backward(model(noisy).sum())
                optimizer.step()
                seen.append(noisy.item())
                if accelerator.updates == stop:
                    accelerator.save_state(tmp_path / "saved")
        return seen

    (whole,) = on_gpus(lambda: train(6), size=1)
    assert on_gpus(train, size=1) == [whole[6:]]


def test_generators_of_all_gpus_are_restored(tmp_path):
    def draws():
        return [torch.rand(3, device=f"cuda:{index}").tolist() for index in range(torch.cuda.device_count())]

    accelerator = Accelerator(device_placement=False)
    draws()
    accelerator.save_state(tmp_path)
    want = draws()
    accelerator.load_state(tmp_path)
    assert draws() == want
