"""What a checkpoint can hold, and that it comes back as it was."""

import collections
import datetime
import threading
from pathlib import Path

import numpy as np
import pytest
import ranks
import safetensors.torch
import torch
from saving import holding, tied
from torch import nn

from paceline import (
    Accelerator,
    CheckpointError,
    PacelineWarning,
)


@pytest.mark.parametrize("blocking", [True, False])
def test_state_of_every_plain_kind_comes_back_as_it_was(tmp_path, blocking):
    base = torch.arange(24.0).view(1, 2, 3, 4)
    state = {
        "numbers": [None, True, 2**80, float("inf"), -0.0, 1 + 2j, "é\ud800", b"\x00\xff"],
        (1, "key"): ({3}, frozenset("a"), range(2, 9, 3), collections.deque([1], 4), torch.Size([2])),
        "maps": [collections.OrderedDict(b=1, a=2), collections.Counter({5: 2}), collections.defaultdict(list, a=[1])],
        "numpy": [np.arange(6, dtype=">i2").reshape(2, 3).T, np.float32(1.5), np.array(["ab"]), np.zeros((0, 2))],
        "tensors": [
            base[0, 1],
            base[..., ::2],
            base.bfloat16(),
            torch.tensor(True),
            torch.ones(2, dtype=torch.cdouble),
        ],
        "more": [torch.eye(2).to_sparse(), nn.Parameter(torch.ones(1)), torch.empty(0, 3), torch.ones(1).expand(3)],
        "things": [
            Path("a/b"),
            torch.float16,
            torch.device("cpu"),
            datetime.timedelta(1, 2),
            datetime.datetime(2020, 1, 2),
        ],
        "__structure__": base.contiguous(memory_format=torch.channels_last),
    }
    accelerator, holder = holding(state)
    accelerator.save_state(tmp_path, blocking=blocking)
    holder.state = None
    accelerator.load_state(tmp_path)
    assert repr(holder.state) == repr(state)
    assert holder.state["__structure__"].is_contiguous(memory_format=torch.channels_last)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_state_that_needs_pickle_is_reported_at_the_save_and_loads_only_on_request(tmp_path):
    accelerator, _ = holding({"trap": Trap(tmp_path / "ran")}, project_dir=tmp_path)
    with pytest.warns(PacelineWarning, match=r"0\.Holder/trap is a test_codec\.Trap.*weights_only=False"):
        accelerator.save_state(tmp_path / "saved")
    for load in (accelerator.resume, lambda **options: accelerator.load_state(tmp_path / "saved", **options)):
        with pytest.raises(CheckpointError, match="runs code from the checkpoint"):
            load()
        assert not (tmp_path / "ran").exists()
        load(weights_only=False)
        (tmp_path / "ran").unlink()


def test_state_that_cannot_be_saved_fails_on_every_rank_and_the_next_save_works(tmp_path):
    def work():
        accelerator, holder = holding(1)
        accelerator.save_state(tmp_path)
        holder.state = {"lock": threading.Lock()} if accelerator.process_index == 1 else 2
        with pytest.raises(CheckpointError, match=r"lock is a _thread\.lock"):
            accelerator.save_state(tmp_path)
        accelerator.wait_for_everyone()
        accelerator.load_state(tmp_path)
        holder.state += accelerator.process_index
        accelerator.save_state(tmp_path)
        holder.state = None
        accelerator.load_state(tmp_path)
        return holder.state

    assert ranks.run(3, work) == [1, 2, 3]


@pytest.mark.parametrize("safe", [True, False])
def test_other_tools_read_the_weights_and_ties_stay(tmp_path, safe):
    accelerator, other = Accelerator(mixed_precision="bf16"), tied()
    model = accelerator.prepare(tied())
    want = model[0].weight.clone()
    accelerator.save_state(tmp_path, safe_serialization=safe)
    if safe:
        safetensors.torch.load_model(other, tmp_path / "model.safetensors")
        assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "paceline.json").stat().st_mode
    else:
        other.load_state_dict(torch.load(tmp_path / "pytorch_model.bin"))
    nn.init.zeros_(model[0].weight)
    accelerator.load_state(tmp_path)
    assert torch.equal(other[1].weight, want) and torch.equal(model[1].weight, want)
    assert model[0].weight is model[1].weight
