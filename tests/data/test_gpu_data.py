"""Batches on their way to a CUDA device."""

import gc
from functools import partial

import pytest
import torch
import zoo
from ranks import on_gpus
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, TensorDataset

from paceline import Accelerator, DataLoaderConfiguration
from paceline.data import device_transfer

pytestmark = pytest.mark.gpu
WAYS = [(0, False), (0, True), (2, False), (2, True)]


@pytest.mark.parametrize("kind", ["shuffled", "stream"])
def test_pinned_batches_arrive_on_the_device_and_gather_once(kind):
    def work():
        accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(non_blocking=True))
        loader = zoo.prepare(accelerator, kind, pin_memory=True, num_workers=1)
        rows = torch.cat([accelerator.gather_for_metrics(it) for it in loader])
        return rows.is_cuda, sorted(zoo.ids([rows.tolist()]))

    assert on_gpus(work) == [(True, list(range(zoo.N)))] * 3


@pytest.mark.parametrize("width", [10, 100_000])
def test_batches_cross_on_a_side_stream_and_the_host_never_waits(width):
    def epoch(workers, pinned):
        rows = torch.arange(256.0)[:, None].repeat(1, width)
        loader = DataLoader(TensorDataset(rows, torch.arange(256)), 4, num_workers=workers, pin_memory=pinned)
        loader, busy, seen = Accelerator().prepare(loader), torch.rand(4096, 4096, device="cuda"), []
        torch.cuda.set_sync_debug_mode("error")
        for x, y in loader:
            busy @ busy  # The host runs ahead, so memory that is reused too early shows in the values.
            seen.append(torch.stack([x.amin(1), x.amax(1), y.float()]))
        torch.cuda.set_sync_debug_mode("default")
        return torch.cat(seen, 1).tolist()

    assert on_gpus(lambda: [epoch(*it) for it in WAYS], size=1) == [[[list(range(256))] * 3] * len(WAYS)]


@pytest.mark.parametrize("workers", [0, 2])
def test_copies_overlap_the_computing_in_bounded_memory(workers):
    def work():
        gc.disable()
        rows, busy = torch.rand(40, 1 << 22), torch.rand(8192, 8192, device="cuda")
        batches, product = (
            iter(Accelerator().prepare(DataLoader(TensorDataset(rows), num_workers=workers))),
            busy @ busy,
        )
        torch.cuda.reset_peak_memory_stats()
        before, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        next(batches)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            for _ in batches:
                torch.mm(busy, busy, out=product)
            torch.cuda.synchronize()
        del _
        assert torch.cuda.memory_allocated() == before
        assert torch.cuda.max_memory_reserved() - reserved <= 5 * rows[0].nbytes
        events = [it for it in profiler.events() if it.device_type.name == "CUDA"]
        copies = [it.time_range for it in events if "HtoD" in it.name]
        products = [it.time_range for it in events if not it.name.startswith("Mem")]
        return len(copies), sum(any(it.start < copy.end and copy.start < it.end for it in products) for copy in copies)

    copies, overlapping = on_gpus(work, size=1)[0]
    assert copies == (38 if workers else 39) and overlapping >= 20


def test_forked_workers_survive_garbage_that_holds_batches():
    def work():
        gc.disable()
        dataset = TensorDataset(torch.rand(8, 1 << 20))
        garbage = list(Accelerator().prepare(DataLoader(dataset, num_workers=1)))
        garbage.append(garbage)
        del garbage
        collecting = DataLoader(range(2), None, num_workers=1, worker_init_fn=lambda _: gc.collect())
        assert list(collecting) == [0, 1]
        garbage = [torch.ones(1).pin_memory()]
        garbage += [garbage, garbage[0].to("cuda", non_blocking=True)]
        del garbage
        assert list(Accelerator().prepare(collecting)) == [0, 1]

    on_gpus(work, size=1)


def odd_batch(expands, numbers):
    values = torch.tensor(numbers)
    image = (values[:, None, None, None] + torch.arange(24.0).view(2, 3, 4)).to(memory_format=torch.channels_last)
    return {
        "plain": (values, values > 3, values.bfloat16(), values[:0], values[0], 1j * values),
        "strided": [image, image.transpose(0, 2), values[::2], values.expand(1 + expands, -1), (1j * values).conj()],
        "packed": pack_sequence([values, values[:1]]),
        "name": f"from {numbers[0]}",
    }


@pytest.mark.parametrize("large", [1, device_transfer.WORTH_OVERLAPPING])
def test_batches_of_any_shape_equal_those_that_torch_moves(large):
    def described(batch):
        tensors = [*batch["plain"], *batch["strided"], batch["packed"].data]
        layouts = [
            (it.tolist(), it.dtype, it.shape, [it.stride(at) for at in range(it.ndim) if it.size(at) > 1])
            for it in tensors
        ]
        return layouts, batch["packed"].batch_sizes.device, batch["name"]

    def moved(batch):
        parts = {name: [it.cuda() for it in batch[name]] for name in ("plain", "strided")}
        return batch | parts | {"packed": batch["packed"].cuda()}

    def work():
        device_transfer.WORTH_OVERLAPPING = large
        for workers, pinned in WAYS:
            collate = partial(odd_batch, not pinned)  # torch cannot pin an expanded tensor.
            loader = DataLoader(range(30), 4, collate_fn=collate, num_workers=workers, pin_memory=pinned)
            got = list(Accelerator().prepare(loader))
            assert all(it.is_cuda for batch in got for it in (*batch["plain"], *batch["strided"], batch["packed"].data))
            assert list(map(described, got)) == [described(moved(it)) for it in loader]

    on_gpus(work, size=1)


def test_dataset_may_lie_on_the_device_and_change_between_batches():
    def work():
        rows, busy = torch.arange(64.0, device="cuda"), torch.rand(4096, 4096, device="cuda")
        seen = []
        for (batch,) in Accelerator().prepare(DataLoader(TensorDataset(rows), 4)):
            seen.append(batch)
            busy @ busy
            rows += 100
        return torch.cat(seen).tolist()

    assert on_gpus(work, size=1) == [[row + 100 * (row // 4) for row in range(64)]]


class Noise:
    """Augmentation on the GPU."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + torch.rand((), device="cuda")


def test_draws_on_the_device_in_a_dataset_resume_exactly(tmp_path):
    def work():
        def start(seed):
            torch.manual_seed(seed)
            accelerator = Accelerator(project_dir=tmp_path)
            return accelerator, accelerator.prepare(DataLoader(Noise(), 2, shuffle=True))

        (accelerator, loader), want = start(0), []
        for number, batch in enumerate(loader):
            want.append((batch + torch.rand((), device="cuda")).tolist())
            if number == 2:
                accelerator.save_state(tmp_path / "saved")
        accelerator, loader = start(1)
        accelerator.resume()
        assert [(batch + torch.rand((), device="cuda")).tolist() for batch in loader] == want[3:]

    on_gpus(work, size=1)
