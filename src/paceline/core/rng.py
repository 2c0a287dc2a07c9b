"""Keys, and the state of the global random number generators (RNGs): torch's, numpy's and Python's."""

import ctypes
import random
import struct
from array import array
from typing import Any, Literal

import numpy as np
import torch
import xxhash

from paceline.core.errors import ConfigurationError

Label = Literal["order", "read", "collate", "open", "workers", "loop", "accumulate", "update", "after", "held"]
"""What a key from `derive` is for. A run's bits depend on these texts, so none can change. New ones may be added.

| Label        | The key seeds                                                                       |
|--------------|-------------------------------------------------------------------------------------|
| `order`      | The permutation of an epoch's indices                                               |
| `read`       | The host's RNGs, before a map-style sample or batch is read                         |
| `collate`    | The host's RNGs, before a batch is collated                                         |
| `open`       | The host's RNGs, before a stream's iterator is made                                 |
| `workers`    | The generator from which torch draws its workers' seeds                             |
| `loop`       | Under `reproducible=True`, the loop's RNGs when it gets a batch                     |
| `accumulate` | Under `reproducible=True`, the loop's RNGs when that batch enters `accumulate()`    |
| `update`     | Under `reproducible=True`, the loop's RNGs once an update's gradients are summed    |
| `after`      | Under `reproducible=True`, the loop's RNGs when a loader has run out                |
| `held`       | The generators that a dataset or a collator holds                                   |
"""

NumpyState = tuple[str, list[int], int, int, float]
"""As `np.random.get_state` gives it: a name, the words, the position, whether a normal number is kept, and that one."""

HostState = tuple[torch.Tensor, Any, Any]
"""The states of torch's CPU generator, numpy's and Python's."""

_WORDS = 624  # In a Mersenne Twister.
_TwisterMemory = ctypes.c_char * (4 * (_WORDS + 1))
_numpy_random: Any = np.random  # Some versions have no types for `get_bit_generator` and `set_bit_generator`.


def derive(*parts: int | Label) -> int:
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


def seed_all(key: int) -> None:
    """Seed the generators of the host and of all devices."""
    torch.manual_seed(key)
    seed_host(key)


def seed_loop(key: int, device: torch.device) -> None:
    """Seed the generators that a training step on `device` draws from."""
    seed_host(key)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(key)


class _NumpyByApi:
    """A snapshot of numpy's global RNG through `get_state`, which takes as long as reading a small batch."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._state = _numpy_random.get_state()

    def go_back(self) -> None:
        _numpy_random.set_bit_generator(self._generator)
        _numpy_random.set_state(self._state)

    def state(self) -> NumpyState:
        name, words, position, has_normal, normal = self._state
        return name, words.tolist(), position, has_normal, normal


class _NumpyByMemory:
    """The same from the generator's memory, in a fifth of the time. numpy does not promise that memory's layout."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._memory = _TwisterMemory.from_address(generator.ctypes.state_address)
        self._words = self._memory.raw
        # numpy makes normal numbers in pairs, and keeps the second apart. Drawing that one changes no word.
        normal = np.random.standard_normal()
        self._normal = normal if self._memory.raw == self._words else None
        self.go_back()

    def go_back(self) -> None:
        if self._normal is None:
            _numpy_random.set_bit_generator(self._generator)  # That drops a kept normal number.
            self._memory.raw = self._words
        else:
            _numpy_random.set_state(self.state())

    def state(self) -> NumpyState:
        *words, position = array("I", self._words).tolist()
        return "MT19937", words, position, int(self._normal is not None), self._normal or 0.0


def _choose_numpy_snapshot() -> type[_NumpyByMemory | _NumpyByApi]:
    """The quick way if it works with this numpy. The global RNG is left as it was."""
    users_generator = _numpy_random.get_bit_generator()
    users_state = _numpy_random.get_state(legacy=False)
    try:
        return _NumpyByMemory if _memory_agrees_with_api() else _NumpyByApi
    except (AttributeError, TypeError, ValueError):
        return _NumpyByApi
    finally:
        _numpy_random.set_bit_generator(users_generator)
        _numpy_random.set_state(users_state)


def _memory_agrees_with_api() -> bool:
    trial = np.random.MT19937(1)
    _numpy_random.set_bit_generator(trial)
    # Nothing is written to the memory before it is known to hold the words and the position.
    _, words, position, _, _ = _NumpyByApi(trial).state()
    if _TwisterMemory.from_address(trial.ctypes.state_address).raw != array("I", [*words, position]).tobytes():
        return False
    for _ in range(2):  # Without a kept normal number, and with one.
        expected = _NumpyByApi(trial).state()
        snapshot = _NumpyByMemory(trial)
        np.random.standard_normal(3)
        snapshot.go_back()
        if not snapshot.state() == _NumpyByApi(trial).state() == expected:
            return False
        np.random.standard_normal()
    return True


_NumpySnapshot = _choose_numpy_snapshot()


class RngSnapshot:
    """The state of the host's generators. As a context, it leaves no trace of what is seeded or drawn inside."""

    def __init__(self) -> None:
        generator = _numpy_random.get_bit_generator()
        if type(generator) is not np.random.MT19937:
            raise ConfigurationError(
                f"numpy's global generator was replaced by a {type(generator).__name__}, whose state Paceline "
                "cannot save. Give that to a numpy.random.Generator of your own instead."
            )
        self._torch = torch.get_rng_state()
        self._numpy = _NumpySnapshot(generator)
        self._python = random.getstate()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.go_back()

    def go_back(self) -> None:
        """Put the generators where they were when the snapshot was taken."""
        torch.set_rng_state(self._torch)
        self._numpy.go_back()
        random.setstate(self._python)

    def state(self) -> HostState:
        """The snapshot in a form that can be stored."""
        return self._torch, self._numpy.state(), self._python


def host_state() -> HostState:
    """The present state of the host's generators."""
    return RngSnapshot().state()


def set_host_state(state: HostState) -> None:
    """Put the host's generators in a state from `host_state`."""
    torch_state, numpy_state, python_state = state
    torch.set_rng_state(torch_state)
    np.random.set_state(numpy_state)
    random.setstate(python_state)


def pack(state: HostState) -> bytes:
    """A state as bytes, as loader states store it: 32-bit integers, two kept normal numbers, and torch's bytes."""
    torch_state, numpy_state, python_state = state
    _, words, position, has_normal, normal = numpy_state
    _, python_words, python_normal = python_state
    integers = array("I", [*words, position, has_normal, *python_words, python_normal is not None])
    return integers.tobytes() + struct.pack("<dd", normal, python_normal or 0.0) + torch_state.numpy().tobytes()


def unpack(data: bytes) -> HostState:
    """The state that `pack` was given."""
    end = 4 * (2 * _WORDS + 4)
    integers = array("I", data[:end]).tolist()
    normal, python_normal = struct.unpack_from("<dd", data, end)
    position, has_normal, *python_words, has_python_normal = integers[_WORDS:]
    return (
        torch.frombuffer(bytearray(data[end + 16 :]), dtype=torch.uint8),
        ("MT19937", integers[:_WORDS], position, has_normal, normal),
        (3, tuple(python_words), python_normal if has_python_normal else None),
    )


def capture(device: torch.device) -> dict[str, Any]:
    """The state of every global generator that a run on `device` draws from. Other GPUs go by `cuda:1` and so on."""
    state: dict[str, Any] = {"host": host_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    for other in _other_gpus(device):
        state[str(other)] = torch.cuda.get_rng_state(other)
    return state


def _other_gpus(device: torch.device) -> list[torch.device]:
    """A model may be spread over several. Reading a generator's state puts nothing on its GPU."""
    if not torch.cuda.is_initialized():
        return []
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    own = torch.device("cuda", device.index or 0) if device.type == "cuda" else None
    return [gpu for gpu in gpus if gpu != own]


def restore(state: dict[str, Any], device: torch.device) -> None:
    """Put the generators in a state from `capture`. That of another kind of device is left out."""
    set_host_state(state["host"])
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
    for name in state:
        other = torch.device(name) if ":" in name else device
        if other != device and other.index < torch.cuda.device_count():
            torch.cuda.set_rng_state(state[name], other)


def freeze(state: dict[str, Any]) -> dict[str, bytes]:
    """A state from `capture` as bytes, which can be compared, and are small to store."""
    return {name: pack(part) if name == "host" else part.numpy().tobytes() for name, part in state.items()}


def thaw(frozen: dict[str, bytes]) -> dict[str, Any]:
    """The state that `freeze` was given."""
    return {
        name: unpack(part) if name == "host" else torch.frombuffer(bytearray(part), dtype=torch.uint8)
        for name, part in frozen.items()
    }
