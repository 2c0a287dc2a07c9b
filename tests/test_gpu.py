"""The CUDA and NCCL paths. Each test uses up to three of the machine's GPUs."""

import pickle

import pytest
import ranks
import sharded
import torch
import zoo
from loops import Job, digest
from sharded import Training
from test_resume import SETTINGS, assert_exact, resume_everywhere
from test_training import train
from torch.utils.data import DataLoader, TensorDataset

from paceline import Accelerator, DataLoaderConfiguration, InitProcessGroupKwargs, PartialState

pytestmark = pytest.mark.gpu


def on_gpus(function, *args):
    return ranks.run(min(torch.cuda.device_count(), 3), function, *args, env={"CUBLAS_WORKSPACE_CONFIG": ":4096:8"})


def on_three_ranks(function):
    """NCCL needs a GPU for each rank. gloo lets them share one."""

    def work():
        backend = "nccl" if torch.cuda.device_count() >= 3 else "gloo"
        Accelerator(kwargs_handlers=[InitProcessGroupKwargs(backend)])
        return function()

    return ranks.run(3, work)


def test_accumulation_equals_plain_pytorch():
    for weights in on_three_ranks(lambda: train(Accelerator(gradient_accumulation_steps=2), 4, "norm")):
        torch.testing.assert_close(weights, train(None, 24, "norm"), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", SETTINGS)
def test_resume_at_every_step_is_bit_identical(tmp_path, name):
    assert_exact(on_gpus(resume_everywhere, tmp_path, SETTINGS[name]))


@pytest.mark.parametrize("kind", ["shuffled", "stream"])
def test_pinned_batches_arrive_on_the_device_and_gather_once(kind):
    def work():
        accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(non_blocking=True))
        rows = torch.cat(
            [
                accelerator.gather_for_metrics(it)
                for it in zoo.prepare(accelerator, kind, pin_memory=True, num_workers=1)
            ]
        )
        return rows.is_cuda, sorted(zoo.ids([rows.tolist()]))

    assert on_three_ranks(work) == [(True, list(range(zoo.N)))] * 3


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

    assert on_three_ranks(work) == ranks.run(1, work) * 3


def test_each_rank_has_its_own_gpu_on_nccl():
    def work():
        state = PartialState()
        return (
            state.device.index or 0,
            state.backend,
            next(iter(Accelerator().prepare(DataLoader(range(9))))).device.type,
        )

    results = on_gpus(work)
    assert results == [(rank, "nccl" if len(results) > 1 else None, "cuda") for rank in range(len(results))]


@pytest.mark.parametrize(("workers", "pinned"), [(0, False), (0, True), (2, False), (2, True)])
def test_batches_cross_on_a_side_stream_and_the_host_never_waits(workers, pinned):
    def work():
        rows = torch.arange(64.0)[:, None].repeat(1, 100_000)
        loader = DataLoader(TensorDataset(rows, torch.arange(64)), 4, num_workers=workers, pin_memory=pinned)
        accelerator, layer = Accelerator(), torch.nn.Linear(100_000, 1)
        model, optimizer, loader = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), 0.0), loader)
        busy, seen = torch.rand(2048, 2048, device="cuda"), []
        torch.cuda.set_sync_debug_mode("error")
        for x, y in loader:
            for _ in range(8):  # The host runs ahead, so memory that is reused too early shows in the values.
                busy @ busy
            seen.append(torch.stack([x.amin(1), x.amax(1), y.float()]))
            with accelerator.accumulate(model):
                accelerator.backward(model(x).mean())
                optimizer.step()
                optimizer.zero_grad()
        torch.cuda.set_sync_debug_mode("default")
        return torch.cat(seen, 1).tolist()

    assert ranks.run(1, work) == [[list(range(64))] * 3]


@pytest.mark.parametrize("plugin", [{}, {"cpu_offload": True, "activation_checkpointing": True}], ids=str)
def test_sharded_training_equals_plain_pytorch_and_resumes(tmp_path, plugin):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")

    def work():
        training = Training(plugin, weighted=True, global_batch_size=12)
        result = training.fit()
        training.accelerator.save_state(tmp_path, blocking=False)
        training.fit(2)
        training.accelerator.load_state(tmp_path)
        return result, sharded.weights(training.accelerator, training.model)

    for result, loaded in on_gpus(work):
        torch.testing.assert_close(result, Training(weighted=True).fit(), atol=1e-4, rtol=1e-3)
        torch.testing.assert_close(loaded, result, atol=0, rtol=0)
