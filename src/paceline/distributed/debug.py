"""Debug mode's check that all ranks are in the same call of Paceline's.

torch's own check compares operations and shapes, by which `gather`, `gather_object` and their kin all look alike.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from paceline.core.errors import DataError, DataWarning, warn
from paceline.distributed import watchdog
from paceline.distributed.process import Runtime

_BYTES = 509
"""A size that no other message has, so that torch's check tells this one from them."""
_OFTEN_IN_BRANCHES = ("wait_for_everyone", "broadcast", "broadcast_object_list")


def check(runtime: Runtime, name: str, ranks: Sequence[int] | None = None) -> Runtime:
    """In debug mode, raise unless every rank is here for `name`. Returns `runtime`, for the call that follows.

    A call among only some `ranks` is not checked.
    """
    if not runtime.debug or runtime.size == 1 or (ranks is not None and len(ranks) < runtime.size):
        return runtime
    calls = _gather_calls(runtime, f"{name}() at {watchdog.calling_line()[-400:]}")
    listed = "".join(f"\n  process {rank}: {call}" for rank, call in enumerate(calls))
    if any(not call.startswith(f"{name}()") for call in calls):
        raise DataError(f"The processes must make the same collective calls in the same order, but are in:{listed}")
    lines = {call.rpartition("/")[2] for call in calls}  # Machines may keep the script in different folders.
    if name not in _OFTEN_IN_BRANCHES and len(lines) > 1:
        warn(
            f"Calls of {name}() from different lines have met. Check that no process has skipped one:{listed}",
            DataWarning,
        )
    return runtime


def _gather_calls(runtime: Runtime, call: str) -> list[str]:
    encoded = call.encode(errors="replace")[:_BYTES].ljust(_BYTES)
    # On the device, so that it meets the calls of DDP and of the script in their group.
    sent = torch.frombuffer(bytearray(encoded), dtype=torch.uint8).to(runtime.device)
    parts = [torch.empty_like(sent) for _ in range(runtime.size)]
    with watchdog.waiting():
        dist.all_gather(parts, sent, runtime.group_for(sent))
        parts = [part.cpu() for part in parts]  # On a device, it is this copy that waits.
    return [part.numpy().tobytes().decode(errors="replace").rstrip() for part in parts]
