"""The block of one micro-batch."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ContextDecorator
from contextvars import Token
from typing import Any

from paceline.training import wrappers
from paceline.training.engine import Engine
from paceline.training.optimizer import accumulating


class MicroBatch(ContextDecorator):
    """A class and not a generator, whose machinery would take a hundredth of a small model's step."""

    _token: Token[Any] | None = None
    _unsynced: AbstractContextManager[None] | None = None

    def __init__(self, engine: Engine, given: Sequence[Any]) -> None:
        self._engine, self._given = engine, given

    def __enter__(self) -> None:
        engine = self._engine
        step = engine.step
        if not step.accumulating:  # One block for each model, nested, is one micro-batch.
            engine.enter(self._given)
            self._token = accumulating.set(step)
        if not step.sync_gradients and not step.plugin.sync_each_batch and engine.runtime.size > 1:
            self._unsynced = wrappers.unsynced(self._given)
            self._unsynced.__enter__()

    def __exit__(self, kind: Any, *_: Any) -> None:
        unsynced, token, self._unsynced, self._token = self._unsynced, self._token, None, None
        if unsynced is not None:
            unsynced.__exit__(None, None, None)
        if token is not None:
            accumulating.reset(token)
            step = self._engine.step
            self._engine.accumulated = ()
            step.end_micro_batch(kind is None)
