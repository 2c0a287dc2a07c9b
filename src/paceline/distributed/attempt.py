"""A part of torchrun's store that no earlier attempt of the job has used.

That store outlives a restart, and holds the addresses at which the dead processes listened. The count of restarts
cannot tell the attempts apart, since each of torchrun's agents has its own. So the main rank draws a name, and each
other rank asks for it with a random ticket, to which no old answer can exist.
"""

import time
import uuid
from typing import Any

import torch.distributed as dist

_ASKING = "paceline/asking"


def fresh_store(store: Any, rank: int, size: int) -> Any:
    """The same on all ranks. Every rank calls this, and waits for at most the store's timeout."""
    name = _give_name(store, size) if rank == 0 else _ask_for_name(store)
    return dist.PrefixStore(name, store)  # type: ignore[attr-defined]


def _ask_for_name(store: Any) -> str:
    ticket = uuid.uuid4().hex[:16]
    store.append(_ASKING, f"{ticket} ")
    name = str(store.get(f"{_ASKING}/{ticket}"), "utf-8")
    store.add(f"{name}/named", 1)
    return name


def _give_name(store: Any, size: int) -> str:
    name = uuid.uuid4().hex[:16]
    deadline = time.monotonic() + store.timeout.total_seconds()
    answered = 0
    while (named := store.add(f"{name}/named", 0)) < size - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"Only {named + 1} of {size} processes have joined within {store.timeout}.")
        tickets = str(store.get(_ASKING), "utf-8").split()[answered:]
        for ticket in tickets:
            store.set(f"{_ASKING}/{ticket}", name)
        answered += len(tickets)
        time.sleep(0.005)
    store.set(_ASKING, "")
    return name
