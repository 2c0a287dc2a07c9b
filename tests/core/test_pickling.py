"""Pickles hold a version and listed fields."""

import io
import pickle
from enum import Enum

import pytest
import ranks
import released
from loops import Job

from paceline import Accelerator, CheckpointError
from paceline.core import pickling


class Mine(Accelerator):
    def __getstate__(self):
        state = super().__getstate__()
        del state["connection"]
        return state | {"note": "edited"}


def test_subclass_keeps_its_attributes_and_may_edit_its_state():
    accelerator = Mine()
    accelerator.connection = lambda: None
    accelerator.note = accelerator.other = "set"
    copy = pickle.loads(pickle.dumps(accelerator))
    assert (type(copy), copy.note, copy.other, hasattr(copy, "connection")) == (Mine, "edited", "set", False)


def test_pickle_of_a_later_release_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(pickling, "VERSION", 2)
        data = pickle.dumps(Job())
    with pytest.raises(CheckpointError, match=r"version 2.*Upgrade Paceline"):
        pickle.loads(data)


class Checking(pickle.Pickler):
    """Notes Paceline's classes whose state has no version."""

    def __init__(self):
        super().__init__(io.BytesIO())
        self.unversioned = set()

    def reducer_override(self, value):
        if not type(value).__module__.startswith("paceline.") or isinstance(value, type | Enum):
            return NotImplemented
        reduced = value.__reduce_ex__(4)
        state = reduced[2] if isinstance(reduced, tuple) and len(reduced) > 2 else None
        if state is not None and not (isinstance(state, dict) and "__paceline__" in state):
            self.unversioned.add(type(value).__name__)
        return reduced


# compat's samplers have only the attributes that Accelerate's API names, which cannot change.
PUBLIC_STATE = {"BatchSamplerShard", "IterableDatasetShard", "SeedableRandomSampler", "SkipBatchSampler"}


@pytest.mark.parametrize("name", [name for name, row in released.PICKLES.items() if 1 in row[1]])
def test_every_object_in_a_pickle_has_a_version(name, tmp_path):
    def unversioned():
        data = released.make_pickle(name, tmp_path)
        pickler = Checking()
        pickler.dump(pickle.loads(data))
        return pickler.unversioned - PUBLIC_STATE

    assert ranks.run(1, unversioned) == [set()]
