"""Running `Trainer`'s updates as windows of `global_batch_size`, on any number of ranks.

`Trainer` takes an update's batches at once, and then steps through them. It is shown equally many on each rank. Some
are only placeholders: for a repeat of weight zero, which keeps this rank in step with the others, or for nothing.

Each real loss is computed as on the ranks that the run began on, however the script scales it. Under a global batch
size that is one rank with the whole update, so that the bits do not depend on the number of them.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch

from paceline.compat.trainer import private
from paceline.compat.trainer.layout import Layout
from paceline.core import nested
from paceline.core.errors import ConfigurationError
from paceline.data import huggingface
from paceline.data.loader import PreparedLoader, cursor_of
from paceline.distributed import objects
from paceline.loop.batch_info import BatchInfo


@dataclass(frozen=True, slots=True)
class _Taken:
    """A batch, with what its iteration said while it was in hand."""

    batch: Any
    info: BatchInfo
    key: int
    delivered: int
    number: int | None
    """Among the micro-batches of all ranks in the update. None for a repeat."""

    @property
    def is_real(self) -> bool:
        return self.number is not None


def placeholder(batch: Any) -> Any:
    """A batch without rows, which adds nothing to `Trainer`'s counts of tokens and operations."""
    return nested.map_tensors(lambda tensor: tensor[:0] if tensor.ndim else tensor, batch)


class Windows:
    """One run's windows. Making it lays the `loader` out."""

    def __init__(self, trainer: Any, loader: Any, layout: Layout) -> None:
        self._trainer = trainer
        self._engine = trainer.accelerator._engine
        self._global_batch = layout.global_batch
        self._ranks = layout.ranks or 1
        """Those whose arithmetic is kept."""
        self._stretches: int = self._engine.topology.sequence.size
        """The ranks that split each sequence. `Trainer` counts them as processes, and divides its tokens by them."""
        self._items_by_rank: list[Any] = []
        """If each of those counted only its own tokens: the counts."""
        self._waiting: deque[_Taken | None] = deque()
        self._size = 0
        """The real micro-batches of all ranks in the update."""
        if why_not := _why_not(trainer, loader, layout):
            remedy = "Leave the global batch size out." if layout.ranks is None else f"Resume on {layout.ranks}."
            raise ConfigurationError(
                f"Paceline cannot keep this run's updates on {self._engine.topology.data.size} processes, because "
                f"{why_not}. {remedy}"
            )
        self._cursor = cursor_of(loader)
        self._cursor.options = replace(self._cursor.options, global_batch_size=layout.global_batch, as_on=layout.ranks)
        self._cursor.make_training_loader(loader)

    @property
    def steps(self) -> int:
        """One rank's micro-batches in a full update, with its repeats."""
        return int(self._engine.loop.num_steps)

    def take(self, stock: Callable[..., Any], batches: Iterator[Any], count: int, device: Any) -> tuple[list[Any], Any]:
        """`get_batch_samples`. The second result counts the tokens of all ranks' real micro-batches."""
        taken = list(self._window(batches))
        if not taken:
            return [], None
        real = [one.batch for one in taken if one.is_real]
        with private.replaced(self._trainer.args, "average_tokens_across_devices", False):
            samples, own_items = stock(iter(real), len(real), device)
        taken[: len(real)] = [replace(one, batch=sample) for one, sample in zip(taken, samples, strict=False)]
        idle = max(count - len(taken), 0)
        self._waiting = deque([*[None] * idle, *taken])
        empty = placeholder(taken[0].batch)
        shown = [*[empty] * idle, *(one.batch if one.is_real else empty for one in taken)]
        if self._ranks > 1 and not self._trainer.args.average_tokens_across_devices:
            self._items_by_rank = [self._count_of_rank(stock, taken, rank, device) for rank in range(self._ranks)]
        return shown, self._total(own_items, device)

    def _count_of_rank(self, stock: Callable[..., Any], taken: list[_Taken], rank: int, device: Any) -> Any:
        own = [one.batch for one in taken if one.number is not None and one.number % self._ranks == rank]
        return self._total(stock(iter(own), len(own), device)[1], device)

    def step(
        self, stock: Callable[..., torch.Tensor], model: Any, _: Any, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        """`training_step`. `Trainer` logs the ranks' mean of what this returns."""
        trainer = self._trainer
        taken = self._waiting.popleft()
        if taken is None:
            return torch.zeros((), device=trainer.args.device)
        accelerator = trainer.accelerator
        backward = accelerator.backward
        passes = self._engine.loop.backwards

        def weighted_backward(loss: torch.Tensor, **options: Any) -> None:
            # The loss is this micro-batch's share of the update's, and the engine takes their mean.
            backward(loss * (self._size / self._ranks), weight=float(taken.is_real), **options)

        private.set_micro_batches(trainer, math.ceil(self._size / self._ranks))
        if self._items_by_rank:
            num_items_in_batch = self._items_by_rank[(taken.number or 0) % self._ranks]
        with ExitStack() as stack:
            self._put_in_hand(taken, stack)
            stack.enter_context(private.replaced(self._engine, "global_batch_size", self._global_batch))
            stack.enter_context(private.replaced(accelerator, "backward", weighted_backward))
            stack.enter_context(private.replaced(accelerator, "_processes_shown", self._ranks * self._stretches))
            stack.enter_context(accelerator.accumulate(model))
            loss = stock(model, taken.batch, num_items_in_batch)
        if self._engine.loop.backwards == passes:
            raise ConfigurationError(
                "To keep its updates on this number of processes, training_step must call accelerator.backward(loss)."
            )
        return loss * (self._engine.topology.data.size / self._ranks) if taken.is_real else torch.zeros_like(loss)

    def _window(self, batches: Iterator[Any]) -> Iterator[_Taken]:
        """This rank's real micro-batches come first."""
        rank = self._engine.topology.data.rank
        for batch in islice(batches, self.steps):
            iteration = self._cursor.last_iteration
            assert iteration is not None and iteration.batch_info is not None
            window = iteration.batch_info.window
            assert window is not None
            self._size = window.size
            yield _Taken(batch, iteration.batch_info, iteration.key, iteration.delivered, window.micro_batches[rank])
            if window.closes:
                return

    def _put_in_hand(self, taken: _Taken, stack: ExitStack) -> None:
        """The engine asks the iteration for the batch in hand, and that has read on to the end of the update."""
        iteration = self._cursor.last_iteration
        assert iteration is not None
        now = iteration.batch_info, iteration.key, iteration.delivered

        def show(info: BatchInfo | None, key: int, delivered: int) -> None:
            iteration.batch_info = info
            iteration.key = key
            iteration.delivered = delivered

        show(taken.info, taken.key, taken.delivered)
        stack.callback(show, *now)

    def _total(self, own: Any, device: Any) -> Any:
        if own is not None:
            own = round(float(own) * self._stretches) if self._stretches > 1 else int(own)
        counts = objects.exchange(self._engine.topology.data, own)
        known = [count for count in counts if count is not None]
        if not known:
            return None
        total = torch.tensor(sum(known), device=device)
        is_whole = self._stretches == 1 or self._trainer.args.average_tokens_across_devices
        return total if is_whole else total / self._stretches


def _why_not(trainer: Any, loader: Any, layout: Layout) -> str | None:
    if not isinstance(loader, PreparedLoader):
        return "get_train_dataloader returns a loader that was not prepared"
    if private.generates(trainer):
        return f"{type(trainer).__name__} groups its generations by the number of processes"
    options = cursor_of(loader).options
    may_take_shards = options.config.dispatch_batches is False and (layout.ranks or 1) > 1
    if options.presharded or (may_take_shards and huggingface.can_shard(loader.dataset, layout.ranks or 1)):
        return "its data is split by rank"
    if options.config.split_batches:
        return "split_batches is set"
    if (loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)) != layout.batch_size:
        return "its loader's batches do not have per_device_train_batch_size samples"
    return None
