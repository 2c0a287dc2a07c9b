"""What a rank holds that no other has a copy of, and so what its death would lose.

The ranks compare their weights, their optimizers and the script's own objects at their 1st, 2nd, 4th, ... mark. Where a
rank's data position or those objects are its own, it leaves them in the job's store at each mark: its *bequest*. The
main rank leaves those objects in any case, since many scripts change them there alone.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from paceline.checkpoint import optimizer_state
from paceline.data.registry import has_dataset_state
from paceline.data.state import Order
from paceline.distributed import watchdog, wire
from paceline.distributed.process import Runtime
from paceline.storage import codec
from paceline.storage.codec import Encoded

_MOST_BYTES = 4 << 20  # The store takes values of up to 8 MB.
_MOST_BYTES_OF_PART = 256 << 10
SCRIPTS_PARTS = ("registered", "carried")


class MarkDigests(NamedTuple):
    """Of one rank's mark."""

    training: int
    """The parameters and the optimizers' states, unless they are sharded."""
    script: int
    """The variables, and the registered and carried objects."""


def digests(training: Any, variables: Any, own_parts: dict[str, Encoded]) -> MarkDigests:
    """They read only a sample of each large tensor."""
    parts = [codec.encode(variables, "A variable"), *(own_parts[name] for name in SCRIPTS_PARTS if name in own_parts)]
    script = [(part.structure, part.tensors) for part in parts]
    return MarkDigests(optimizer_state.digest(training) >> 2, optimizer_state.digest(script) >> 2)


def has_script_state(process: dict[str, Any], own_parts: dict[str, Encoded]) -> bool:
    """Whether there are any variables, or registered or carried objects."""
    return bool(process.get("variables")) or has_objects(own_parts, SCRIPTS_PARTS)


def has_objects(own_parts: dict[str, Encoded], names: Iterable[str]) -> bool:
    """Whether one of the named parts holds an object of the script's."""
    return any(own_parts[name].structure["pairs"] for name in names if name in SCRIPTS_PARTS and name in own_parts)


def digest_of_part(part: Encoded) -> int:
    """It reads only a sample of each large tensor."""
    return optimizer_state.digest((part.structure, part.tensors))


def differences(world: Runtime, own: MarkDigests) -> tuple[bool, bool]:
    """For each of the digests, whether some ranks have different ones. Every rank calls this."""
    both = torch.tensor([own, [-digest for digest in own]], dtype=torch.int64, device="cpu")
    with watchdog.waiting():
        dist.all_reduce(both, dist.ReduceOp.MAX, world.host_group())
    training, script = (both[0] != -both[1]).tolist()
    return training, script


def positions_needed(loader_states: list[dict[str, Any]]) -> str:
    """Whose data position no other rank knows: that of "all", of the "main" one, or of "none"."""
    for state in loader_states:
        shape = state["shape"]
        has_state_of_its_reads = shape["order"] != Order.STREAM and not shape["dispatched"] and has_dataset_state(state)
        if shape["split"] or has_state_of_its_reads:
            return "all"
    return "main" if any(state["shape"]["dispatched"] for state in loader_states) else "none"


@dataclass
class Bequest:
    """What a rank has left of one mark."""

    process: dict[str, Any] | None
    """Its part `process`, unless it has left only the trackers' state."""
    parts: dict[str, Encoded]
    """Its other own parts."""
    trackers: str | None
    left_out: dict[str, int] = field(default_factory=dict)
    """The digest of each of the script's parts that was too large."""


class Bequests:
    """Those of each rank's last two marks."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def leave(self, rank: int, serial: int, bequest: Bequest) -> None:
        """Parts that are large stay out. This waits for no answer."""
        small = {name: part for name, part in bequest.parts.items() if _is_small(part)}
        large = [name for name in SCRIPTS_PARTS if name in bequest.parts and name not in small]
        left_out = {name: digest_of_part(bequest.parts[name]) for name in large}
        message = wire.pack((serial, replace(bequest, parts=small, left_out=left_out)))
        if len(message) <= _MOST_BYTES:
            self._store.set(f"{rank}/{serial % 2}", message.tobytes())

    def find(self, rank: int, serial: int) -> Bequest | None:
        """A rank's bequest of a mark, if it came that far."""
        key = f"{rank}/{serial % 2}"
        if not self._store.check([key]):
            return None
        message = torch.frombuffer(bytearray(self._store.get(key)), dtype=torch.uint8).numpy()
        found_serial, bequest = wire.unpack(message)
        return bequest if found_serial == serial else None


def _is_small(part: Encoded) -> bool:
    return not part.sharded and sum(tensor.nbytes for tensor in part.tensors.values()) <= _MOST_BYTES_OF_PART
