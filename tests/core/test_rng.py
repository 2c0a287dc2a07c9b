"""Keys stay what they were, and snapshots agree with the generators' own states."""

import ctypes
import typing

import numpy as np
import pytest
import torch
import xxhash
from hypothesis import given, strategies as st

from paceline.core import rng

LABELS = ("order", "read", "collate", "open", "workers", "loop", "accumulate", "update", "after")


def test_labels_of_keys_never_change():
    """A run's bits depend on them. New ones may follow."""
    assert typing.get_args(rng.Label)[: len(LABELS)] == LABELS


@pytest.mark.parametrize("label", LABELS)
def test_key_is_the_hash_of_its_parts_as_text(label):
    assert rng.derive(12, label, 3) == xxhash.xxh3_64_intdigest(f"12/{label}/3".encode()) // 2


@pytest.mark.parametrize("way", [rng._NumpyByMemory, rng._NumpyByApi])
@given(st.integers(0, 2**32 - 1), st.integers(0, 700), st.integers(0, 3))
def test_snapshot_of_numpys_state_equals_numpys_own(way, seed, uniforms, normals):
    np.random.seed(seed)
    np.random.random(uniforms)
    np.random.standard_normal(normals)
    name, words, *rest = np.random.get_state()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rng, "_NumpySnapshot", way)
        assert rng.host_state()[1] == (name, words.tolist(), *rest)
        with rng.RngSnapshot():
            np.random.standard_normal(uniforms)
    np.testing.assert_equal(np.random.get_state(), (name, words, *rest))


def test_installed_numpy_is_read_the_quick_way():
    assert rng._NumpySnapshot is rng._NumpyByMemory


class ShiftedMemory:
    """As if the generator's struct had lost its first word."""

    @staticmethod
    def from_address(address):
        return (ctypes.c_char * (4 * 624)).from_address(address + 4)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (rng, "_TwisterMemory", ShiftedMemory),
        (rng, "_TwisterMemory", None),
        (rng._NumpyByMemory, "go_back", lambda _: None),
    ],
    ids=["another layout", "no address", "no way back"],
)
def test_check_falls_back_on_get_state_where_memory_does_not_serve(monkeypatch, owner, name, value):
    monkeypatch.setattr(owner, name, value)
    assert rng._choose_numpy_snapshot() is rng._NumpyByApi


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
def test_check_leaves_the_scripts_generator_as_it_was(kind):
    usual = np.random.get_bit_generator()
    generator = kind(5)
    np.random.set_bit_generator(generator)
    try:
        first = np.random.standard_normal()  # numpy keeps the second of the pair.
        rng._choose_numpy_snapshot()
        assert np.random.get_bit_generator() is generator
        assert [first, *np.random.standard_normal(4)] == list(np.random.RandomState(kind(5)).standard_normal(5))
    finally:
        np.random.set_bit_generator(usual)


def test_each_gpus_generator_is_captured(monkeypatch):
    states = {index: torch.tensor([index + 1], dtype=torch.uint8) for index in range(3)}
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(states))
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: states[device.index])
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: states.update({device.index: state}))
    frozen = rng.freeze(rng.capture(torch.device("cuda", 1)))
    states = dict.fromkeys(range(3))
    rng.restore(rng.thaw(frozen), torch.device("cuda", 1))
    assert [state.item() for state in states.values()] == [1, 2, 3]
    # On a machine with fewer, where this rank has another.
    states = {0: None}
    rng.restore(rng.thaw(frozen), torch.device("cuda", 0))
    assert [state.item() for state in states.values()] == [2]
