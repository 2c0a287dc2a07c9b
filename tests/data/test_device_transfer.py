"""Batches on their way to the device, with stand-ins for streams and pinned memory."""

import dataclasses
import gc
import warnings
import weakref

import pytest
import torch
from batches import Filled, described
from torch.utils.data import DataLoader, Subset

from paceline import Accelerator
from paceline.data import device_transfer


class Failing(Filled):
    def __getitem__(self, index):
        return {"row": torch.tensor([10 // (10 - index)]), "id": index, "name": str(index)}


@pytest.mark.parametrize("workers", [0, 1])
def test_side_stream_copies_change_neither_batches_nor_position_nor_errors(monkeypatch, workers):
    """On torch's stand-ins for streams on the CPU. Only a loader with workers may copy ahead."""
    copied = []
    monkeypatch.setattr(device_transfer, "overlaps", lambda _: True)
    monkeypatch.setattr(device_transfer, "WORTH_OVERLAPPING", 1)
    monkeypatch.setattr(device_transfer, "_pinned_copy", lambda it: copied.append(it.clone()) or copied[-1])
    loader, got = Accelerator().prepare(DataLoader(Failing(), 2, num_workers=workers)), []
    with warnings.catch_warnings(), pytest.raises(ZeroDivisionError):
        warnings.filterwarnings("ignore", "'pin_memory' argument")
        for number, batch in enumerate(loader, 1):
            got.append(batch)
            assert len(copied) == 2 * min(number + workers, 5)
            assert not {it.data_ptr() for it in copied} & {batch["row"].data_ptr(), batch["id"].data_ptr()}
            assert loader.state_dict()["position"]["samples"] == 2 * number
    assert described(got) == described(DataLoader(Subset(Failing(), range(10)), 2))


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_are_freed_without_the_collector_and_workers_leave_inherited_garbage_alone(monkeypatch, workers):
    monkeypatch.setattr(device_transfer, "overlaps", lambda _: True)
    monkeypatch.setattr(device_transfer, "WORTH_OVERLAPPING", 1000)
    monkeypatch.setattr(device_transfer, "_pinned_copy", torch.clone)
    gc.disable()
    garbage = Filled()
    garbage.itself, inherited = garbage, weakref.ref(garbage)
    del garbage
    loader = DataLoader(range(3), collate_fn=lambda _: (gc.collect(0), torch.ones(999), inherited() is None)[1:])
    loader.num_workers = workers
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            seen = [(weakref.ref(tensor), freed) for tensor, freed in Accelerator().prepare(loader)]
        assert [(tensor(), freed) for tensor, freed in seen] == [(None, not workers)] * 3
        assert not gc.isenabled()
    finally:
        gc.enable()


@dataclasses.dataclass
class Pinning:
    x: torch.Tensor
    y: torch.Tensor
    pinned: bool = False

    def pin_memory(self):
        self.x = self.x.clone()
        self.y = self.y.clone()  # It may take the place in memory that x had.
        self.pinned = True
        return self


@pytest.mark.parametrize("copied", [False, True])
def test_users_batch_classes_pin_and_move_themselves(monkeypatch, copied):
    class BatchFeature:
        def to(self, device):
            return "moved"

    monkeypatch.setattr(device_transfer, "overlaps", lambda _: copied)
    monkeypatch.setattr(device_transfer, "WORTH_OVERLAPPING", 1)
    monkeypatch.setattr(device_transfer, "_pinned_copy", torch.clone)
    loader = DataLoader(range(9), collate_fn=lambda _: Pinning(torch.zeros(1), torch.ones(1)), pin_memory=True)
    assert [(it.x.item(), it.y.item(), it.pinned) for it in Accelerator().prepare(loader)] == [(0, 1, copied)] * 9
    assert list(Accelerator().prepare(DataLoader([0], collate_fn=lambda _: BatchFeature()))) == ["moved"]
