"""Training on ranks that have different numbers of batches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch.distributed.algorithms.join import Join, Joinable

from paceline.core.errors import ConfigurationError
from paceline.distributed import objects
from paceline.training import wrappers
from paceline.training.engine import Engine


@contextmanager
def joined(engine: Engine, joinables: Sequence[Any]) -> Iterator[None]:
    if engine.runtime.size == 1 or engine.global_batch_size:  # Then all ranks loop equally often anyway.
        yield
        return
    if engine.sharding.models:
        raise ConfigurationError("A sharded model needs every process in every step. Use even_batches=True.")
    members = [wrappers.replicated(joinable) or joinable for joinable in joinables]
    if not members or not all(isinstance(member, Joinable) for member in members):
        raise ConfigurationError(
            f"joinables must be prepared models or other Joinables, but are {[type(it).__name__ for it in joinables]}."
        )
    engine.joining = True
    try:
        with Join(members):
            yield
    finally:
        engine.joining = False
    _catch_up(engine)


def _catch_up(engine: Engine) -> None:
    """torch's Join hands on the weights alone. Ranks that missed steps would go on with older moments and rates."""
    runtime, step = engine.runtime, engine.step
    updates = objects.exchange(runtime, step.updates)
    if min(updates) == max(updates):
        return
    source = updates.index(max(updates))
    # An optimizer that joins by itself keeps a different part of its state on each rank.
    holders: list[Any] = [it for it in engine.optimizers if not isinstance(it.optimizer, Joinable)]
    holders += engine.schedulers
    if step.scaling:
        step.scaling.settle()
        holders.append(step.scaling.scaler)
    states = objects.share(runtime, [it.state_dict() for it in holders] if runtime.rank == source else [], source)
    if runtime.rank != source:
        for holder, state in zip(holders, states, strict=True):
            holder.load_state_dict(state)
    step.updates = max(updates)
