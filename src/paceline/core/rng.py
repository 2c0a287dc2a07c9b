"""Keys, and the state of the global random generators."""

import ctypes
import random
import struct
from array import array
from typing import Any

import numpy as np
import torch
import xxhash

from paceline.core.errors import ConfigurationError

HostState = tuple[torch.Tensor, Any, Any]

_WORDS = 624  # In a Mersenne Twister.
_Twister = ctypes.c_char * (4 * (_WORDS + 1))


def derive(*parts: int | str) -> int:
    """A 63-bit key. Stored positions depend on this function, so it can never change."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode()) >> 1


def draw() -> int:
    """A seed from torch's global generator."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


def seed_host(key: int) -> None:
    """Seed torch's CPU generator, numpy's and Python's. `torch.manual_seed` is far slower, and reseeds devices."""
    # All three are Mersenne Twisters. Seeded alike, they would give one sequence three times.
    torch.default_generator.manual_seed(key)
    np.random.seed((key >> 31) & 0xFFFFFFFF)
    random.seed(key)


class RngSnapshot:
    """The place of the host's generators. As a context, it leaves no trace of what is seeded or drawn inside.

    It reads numpy's state from memory, because `np.random.get_state` takes as long as reading a small batch.
    """

    def __init__(self) -> None:
        self._generator = np.random.get_bit_generator()  # type: ignore[attr-defined, no-untyped-call, unused-ignore]
        if type(self._generator) is not np.random.MT19937:
            raise ConfigurationError(
                f"numpy's global generator was replaced by a {type(self._generator).__name__}, whose state Paceline "
                "cannot save. Give that to a numpy.random.Generator of your own instead."
            )
        self._memory = _Twister.from_address(self._generator.ctypes.state_address)
        self._torch, self._words, self._python = torch.get_rng_state(), self._memory.raw, random.getstate()
        # numpy makes normal numbers in pairs, and keeps the second apart. Drawing that one changes no word.
        normal = np.random.standard_normal()
        self._normal = normal if self._memory.raw == self._words else None
        self._return_numpy()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.go_back()

    def go_back(self) -> None:
        torch.set_rng_state(self._torch)
        self._return_numpy()
        random.setstate(self._python)

    def state(self) -> HostState:
        *words, place = array("I", self._words).tolist()
        return self._torch, ("MT19937", words, place, int(self._normal is not None), self._normal or 0.0), self._python

    def _return_numpy(self) -> None:
        if self._normal is None:
            # Setting the generator drops a kept normal number.
            np.random.set_bit_generator(self._generator)  # type: ignore[attr-defined, no-untyped-call, unused-ignore]
            self._memory.raw = self._words
        else:
            np.random.set_state(self.state()[1])


def host_state() -> HostState:
    return RngSnapshot().state()


def set_host_state(state: HostState) -> None:
    torch.set_rng_state(state[0])
    np.random.set_state(state[1])
    random.setstate(state[2])


def pack(state: HostState) -> bytes:
    _, (_, words, place, has_gauss, gauss), (_, python, python_gauss) = state
    numbers = array("I", [*words, place, has_gauss, *python, python_gauss is not None])
    return numbers.tobytes() + struct.pack("<dd", gauss, python_gauss or 0.0) + state[0].numpy().tobytes()


def unpack(data: bytes) -> HostState:
    end = 4 * (2 * _WORDS + 4)
    numbers, (gauss, python_gauss) = array("I", data[:end]).tolist(), struct.unpack_from("<dd", data, end)
    place, has_gauss, *python, has_python_gauss = numbers[_WORDS:]
    return (
        torch.frombuffer(bytearray(data[end + 16 :]), dtype=torch.uint8),
        ("MT19937", numbers[:_WORDS], place, has_gauss, gauss),
        (3, tuple(python), python_gauss if has_python_gauss else None),
    )


def capture(device: torch.device) -> dict[str, Any]:
    """The state of every global generator that a run on `device` draws from."""
    state: dict[str, Any] = {"host": host_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore(state: dict[str, Any], device: torch.device) -> None:
    set_host_state(state["host"])
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def seed_all(key: int) -> None:
    """Seed the generators of the host and of all devices."""
    torch.manual_seed(key)
    seed_host(key)


def seed_loop(key: int, device: torch.device) -> None:
    """Seed the generators that a training step on `device` draws from."""
    seed_host(key)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(key)
