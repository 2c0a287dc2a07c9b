"""Side-stream copies on a model of a device, whose streams run in the worst order that their waits allow.

The model keeps two rules of CUDA: streams are ordered only by waits, and freed memory goes at once to the next
allocation on the stream that allocated it.
"""

from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from paceline import Accelerator
from paceline.data import device_transfer as placing

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory' argument")


class Stream:
    """Runs its work at once if `prompt`, and otherwise only when another stream waits for it."""

    def __init__(self, prompt):
        self.prompt, self.queue, self.started = prompt, deque(), 0
        self.free, self.blocks = [], 0

    def add(self, work):
        self.queue.append(work)
        if self.prompt:
            self.synchronize()

    def run(self, until):
        while self.started < until:
            self.started += 1
            self.queue.popleft()()

    def synchronize(self):
        self.run(self.started + len(self.queue))

    def wait_stream(self, other):
        until = other.started + len(other.queue)
        self.add(lambda: other.run(until))


class Device:
    def __init__(self, prompt):
        self.computing, self.side = Stream(prompt == "computing"), Stream(prompt == "side")
        self.current, self.on_copy = self.computing, lambda: None

    def current_device(self):
        return 0

    def current_stream(self, device):
        return self.current

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before


class OnDevice:
    """A tensor that the current stream will fill with the contents of `source`."""

    def __init__(self, device, source):
        self.device, self.owner = device, device.current
        self.owner.blocks += not self.owner.free
        self.block = block = self.owner.free.pop() if self.owner.free else []
        self.owner.add(lambda: block.__setitem__(slice(None), source))

    def clone(self):
        return OnDevice(self.device, self.block)

    def __del__(self):
        self.owner.free.append(self.block)


@pytest.fixture(params=["side", "computing", "neither"])
def device(request, monkeypatch):
    device = Device(prompt=request.param)

    def pinned(tensor):
        values = tensor.flatten().tolist()
        if device.current is device.side:
            device.side.add(device.on_copy)
        return SimpleNamespace(to=lambda *_, non_blocking: OnDevice(device, values))

    monkeypatch.setattr(placing, "torch", SimpleNamespace(get_device_module=lambda _: device))
    monkeypatch.setattr(placing, "overlaps", lambda _: True)
    monkeypatch.setattr(placing, "WORTH_OVERLAPPING", 100)
    monkeypatch.setattr(placing, "_side_stream", lambda *_: device.side)
    monkeypatch.setattr(placing, "_pinned_copy", pinned)
    return device


def loader(workers):
    """Two tensors for the side stream, and one that is too small for it."""
    rows = torch.arange(2000).view(40, 50)
    return DataLoader(TensorDataset(rows, -rows, torch.arange(40)), 4, num_workers=workers)


def compute(device, batch, seen):
    blocks = [it.block for it in batch]
    device.current.add(lambda: seen.append([list(it) for it in blocks]))


@pytest.mark.parametrize("workers", [0, 2])
def test_loop_computes_on_the_right_values_in_bounded_memory(device, workers):
    prepared, seen = Accelerator().prepare(loader(workers)), []
    for _ in range(2):
        for batch in prepared:
            compute(device, batch, seen)
    device.computing.synchronize()
    assert seen == 2 * [[it.flatten().tolist() for it in batch] for batch in loader(0)]
    assert device.side.blocks == 2


@pytest.mark.parametrize("workers", [0, 2])
def test_kept_batches_keep_their_values(device, workers):
    seen = []
    for batch in list(Accelerator().prepare(loader(workers))):
        compute(device, batch, seen)
    device.computing.synchronize()
    assert seen == [[it.flatten().tolist() for it in batch] for batch in loader(0)]


@pytest.mark.parametrize("device", ["side"], indirect=True)
@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_crosses_before_the_step_ahead_of_it_has_run(device, workers):
    seen, steps_run = [], []
    device.on_copy = lambda: steps_run.append(len(seen))
    for batch in Accelerator().prepare(loader(workers)):
        compute(device, batch, seen)
    assert steps_run[::2] == [0, 0, 1, 2, 3, 4, 5, 6, 7, 8]
