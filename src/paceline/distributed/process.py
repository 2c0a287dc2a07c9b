"""This process's place in its job, and the process groups that join the job."""

import atexit
import contextlib
import os
import uuid
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from paceline.config import environment
from paceline.config.environment import Placement
from paceline.config.options import DistributedType, InitProcessGroupKwargs
from paceline.core import checks, torch_private
from paceline.core.errors import ConfigurationError, ConfigurationWarning, warn
from paceline.distributed import alarm, attempt, watchdog
from paceline.launch import network

_NCCL_DEFAULT_SECONDS = 600
_MOST_CONNECTED_AT_ONCE = 64
"""In a larger group gloo connects two ranks only when they first talk."""

_host_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_attempt_names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
"""For a default group whose store outlives it: what sets its keys apart from those of earlier attempts."""


def placement() -> Placement:
    """Where this process stands, without joining the job."""
    if not dist.is_initialized():
        return environment.placement()
    rank = dist.get_rank()
    return Placement(rank, dist.get_world_size(), environment.local_rank(rank))


class Runtime:
    """A handle on the job. It pickles as its settings, and so attaches to whichever job loads it."""

    def __init__(self, cpu: bool = False, options: InitProcessGroupKwargs | None = None) -> None:
        self.cpu = cpu
        self.options = options or InitProcessGroupKwargs()
        place = placement()
        self.rank = place.rank
        self.size = place.size
        self.local_rank = place.local_rank
        self.device = _device(cpu, place)
        self.debug = environment.switch(environment.DEBUG_MODE)

    def __reduce__(self) -> tuple[Any, ...]:
        return Runtime, (self.cpu, self.options)  # Stored pickles call the constructor, so keep these two arguments.

    @property
    def distributed_type(self) -> DistributedType:
        """`NO` for one process, and otherwise the `MULTI_` member for the kind of device."""
        if self.size == 1:
            return DistributedType.NO
        return DistributedType.__members__.get(f"MULTI_{self.device.type.upper()}", DistributedType.MULTI_GPU)

    def start(self) -> "Runtime":
        """Select the device and join the job."""
        alarm.install()
        if self.device.index is not None and self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device.index)
        if self.size > 1:
            self.host_group()
            if environment.number("TORCHELASTIC_MAX_RESTARTS", 0):  # The script may have made the group itself.
                self._name_attempt()
            if self.debug:  # The script may have made the group itself.
                torch_private.compare_calls(dist.group.WORLD, self.store("debug"), self.timeout)
            watchdog.watch(_prefixed("hangs"))
            wanted = self.options.timeout
            if wanted is not None and wanted.total_seconds() != self.timeout:
                warn(
                    f"timeout={wanted} has no effect: the process group exists already, with {self.timeout:g} s. "
                    "Pass the timeout to the first Accelerator or PartialState of the process.",
                    ConfigurationWarning,
                )
            alarm.introduce(self.store("processes"), self.rank)
        else:
            watchdog.watch_alone()
        return self

    def host_group(self) -> Any:
        """The group for what lives on the CPU: the default one, unless that serves devices only or is compared."""
        if not dist.is_initialized():
            self._join()
        world = dist.group.WORLD
        if "gloo" in dist.get_backend() and not self.debug:
            return world
        if world not in _host_groups:
            # torch's comparison counts sends as calls, and Paceline's ranks do not send equally often.
            with _uncompared(), starting_gloo(self.size):
                _host_groups[world] = dist.new_group(backend="gloo", timeout=self._timeout_of_side_group())
        return _host_groups[world]

    def _timeout_of_side_group(self) -> timedelta | None:
        """A script that has made the default group itself has given its timeout to that."""
        if self.options.timeout is not None:
            return self.options.timeout
        seconds = torch_private.timeout_if_known(dist.group.WORLD)
        # NCCL's default is shorter than gloo's, and a script that has chosen none keeps gloo's.
        return None if seconds is None or seconds == _NCCL_DEFAULT_SECONDS else timedelta(seconds=seconds)

    def _name_attempt(self) -> None:
        """torchrun's store outlives a restart, and each of its agents counts the restarts in its own way."""
        world = dist.group.WORLD
        if _is_under_torchrun() and world not in _attempt_names:
            name = torch.tensor(list(uuid.uuid4().bytes[:8]), dtype=torch.uint8, device="cpu")
            dist.broadcast(name, 0, self.host_group())
            _attempt_names[world] = bytes(name.tolist()).hex()

    def group_for(self, tensor: torch.Tensor) -> Any:
        """The group whose back end serves this tensor's device."""
        host = self.host_group()
        return host if tensor.device.type == "cpu" and "gloo" not in dist.get_backend() else dist.group.WORLD

    @property
    def timeout(self) -> float:
        """Seconds that one rank waits for another."""
        return torch_private.timeout_seconds(self.host_group())

    def store(self, prefix: str) -> Any:
        """The job's key-value store, for what ranks tell each other without all waiting at one point."""
        self.host_group()
        return dist.PrefixStore(_prefixed(prefix), torch_private.default_store())  # type: ignore[attr-defined]

    def is_writer(self, on_each_node: bool) -> bool:
        """Whether this rank writes what all have alike: the main one or, if `on_each_node`, each machine's first."""
        return self.rank == 0 or (on_each_node and self.local_rank == 0)

    def token(self, name: str) -> str:
        """A random text that is the same on every rank that asks for `name`."""
        proposal = uuid.uuid4().hex[:16]
        return proposal if self.size == 1 else first_to_say(self.store("token"), name, proposal)

    def _join(self) -> None:
        backend = self._choose_backend()
        if backend != "gloo" and self.device.type != "cpu":
            self._take_own_device()
        if self.options.init_method in (None, "env://"):
            self._export_place()
        if self.debug:  # Each group then compares the ranks' calls before it makes them.
            dist.set_debug_level(dist.DebugLevel.DETAIL)  # type: ignore[attr-defined]
            if backend == "gloo":  # DDP takes such a group for a plain one of gloo's by that name, and crashes.
                backend = ",".join(f"{kind}:gloo" for kind in dict.fromkeys(["cpu", self.device.type]))
        with watchdog.while_joining(self.rank, self.size), starting_gloo(self.size):
            store = self._store_of_attempt()
            init_method = self.options.init_method if store is None else None
            dist.init_process_group(backend, init_method, self.options.timeout, self.size, self.rank, store)
        atexit.register(_leave, os.getpid())
        self._name_attempt()
        watchdog.watch(_prefixed("hangs"))

    def _store_of_attempt(self) -> Any:
        """None where torch's own choice of a store is new for each attempt."""
        is_shared = _is_under_torchrun() and environment.text("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if not is_shared or self.options.init_method not in (None, "env://"):
            return None
        timeout = self.options.timeout or dist.constants.default_pg_timeout
        store, _, _ = next(rendezvous("env://", self.rank, self.size, timeout=timeout))
        store.set_timeout(timeout)
        return attempt.fresh_store(store, self.rank, self.size)

    def _choose_backend(self) -> str:
        backend = self.options.backend
        if backend in (None, "nccl"):
            backend = dist.Backend.default_device_backend_map.get(self.device.type)
            if backend is None or self.device.type == "mps":
                raise ConfigurationError(f"torch cannot join processes on {self.device.type}. Pass cpu=True.")
        if ":" in backend:  # One for each kind of device, such as "cpu:gloo,cuda:nccl".
            return backend
        return checks.choice("backend", backend, [name for name in dist.Backend.backend_list if name != "undefined"])

    def _take_own_device(self) -> None:
        """A device's back end lets no two ranks share one device."""
        count = torch.accelerator.device_count()
        if self.local_rank >= count and not environment.may_see_own_devices_only(count):
            raise ConfigurationError(
                f"This is process {self.local_rank + 1} on a machine with {count} {self.device.type} devices. "
                f"Start at most {count} processes on it, or pass cpu=True."
            )
        torch.accelerator.set_device_index(self.device.index)

    def _export_place(self) -> None:
        """Under srun or mpirun, set what torchrun would have. torch and other libraries look there."""
        address, port = environment.meeting_point()
        if address is None:
            raise ConfigurationError(
                f"This is process {self.rank} of {self.size}, but MASTER_ADDR is not set. Set it to the address of the "
                "machine that runs process 0, or set WORLD_SIZE=1 if the processes are separate jobs."
            )
        values = {"RANK": self.rank, "WORLD_SIZE": self.size, "LOCAL_RANK": self.local_rank}
        environment.update({name: str(value) for name, value in values.items()})
        environment.update({"MASTER_ADDR": address, "MASTER_PORT": str(port)})


def first_to_say(store: Any, key: str, value: str) -> str:
    """Set `key` unless another rank has, and return what it holds. This waits for nobody."""
    return str(store.compare_set(key, "", value), "utf-8")


def first_to_say_if_there(store: Any, key: str, value: str) -> str:
    """The same for a check that a rank can do without. Under srun, the store ends with the main rank's process."""
    try:
        return first_to_say(store, key, value)
    except dist.DistNetworkError:
        return value


def starting_gloo(size: int) -> contextlib.AbstractContextManager[None]:
    """The block in which a gloo group of so many ranks is made. It gets the settings that the user has not given."""
    settings = {}
    if card := network.card_for_gloo(environment.text("MASTER_ADDR")):
        settings["GLOO_SOCKET_IFNAME"] = card
    if size > _MOST_CONNECTED_AT_ONCE and not environment.text("TORCH_GLOO_LAZY_INIT"):
        settings["TORCH_GLOO_LAZY_INIT"] = "1"
    return environment.changed(settings)


@contextlib.contextmanager
def _uncompared() -> Iterator[None]:
    engine: Any = dist
    level = engine.get_debug_level()
    engine.set_debug_level(engine.DebugLevel.OFF)
    try:
        yield
    finally:
        engine.set_debug_level(level)


def _is_under_torchrun() -> bool:
    return bool(environment.text("TORCHELASTIC_RUN_ID")) and not environment.text(environment.LAUNCHED_AT)


def _prefixed(name: str) -> str:
    return f"paceline/{_attempt_names.get(dist.group.WORLD, 0)}/{name}"


def _device(cpu: bool, place: Placement) -> torch.device:
    if cpu or environment.switch(environment.USE_CPU):
        return torch.device("cpu")
    if named := environment.text(environment.DEVICE):
        device = torch.device(named)
    elif (found := torch.accelerator.current_accelerator(check_available=True)) is not None:
        device = found
    else:
        return torch.device("cpu")
    if place.size == 1 or device.type == "cpu" or device.index is not None:
        return device
    return torch.device(device.type, place.local_rank % torch.accelerator.device_count())


def _leave(pid: int) -> None:
    if os.getpid() == pid and dist.is_initialized():
        dist.destroy_process_group()
