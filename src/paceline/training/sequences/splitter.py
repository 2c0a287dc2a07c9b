"""The block of `maybe_context_parallel`.

1. The ranks of the `sequence` group have the same batch. Each cuts the script's tensors, in place, to its stretch.
2. Inside the block, attention covers the whole sequence, and all else runs on the stretch.
3. Each rank's loss is that of its own tokens. Gradients are averaged over the `loss` group, which has these ranks too,
   so weighing each loss by its tokens gives the mean over the whole sequence.
4. The tensors are made whole again.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from paceline.core import checks, nested
from paceline.core.errors import ConfigurationError, ConfigurationWarning, DataError, TrainingWarning, warn
from paceline.core.fingerprint import fingerprint
from paceline.distributed import collectives, objects
from paceline.distributed.topology import Topology
from paceline.training import wrappers
from paceline.training.prepared import Prepared
from paceline.training.sequences import empty_loss, transformers_models
from paceline.training.sequences.transformers_models import TransformersModels
from paceline.training.sequences.watch import SequenceWatch
from paceline.training.strategies.base import Strategy


class SequenceSplitter:
    """One accelerator's context parallelism. It does nothing if the topology has none."""

    def __init__(self, topology: Topology, prepared: Prepared) -> None:
        self._topology = topology
        self._group = topology.sequence
        self._prepared = prepared
        self.blocks = 0
        """How many have begun."""
        self.is_splitting = False
        self.follows_mixing = True
        """Whether to warn of calls that seem to work along the sequence. `Trainer` has checks of its own."""
        self._watch: SequenceWatch | None = None
        """That of the last block."""
        self._has_run_model = False
        self._is_training = False
        """A model has run with gradients in the last block."""

    @contextmanager
    def split(self, buffers: Any, dimensions: Any, left_split: Any) -> Iterator[None]:
        """The block. `Accelerator.maybe_context_parallel` describes the arguments."""
        if self._group.size == 1:
            yield
            return
        if self.is_splitting:
            raise ConfigurationError("maybe_context_parallel cannot be nested. List all tensors in one call.")
        cuts = _checked_cuts(buffers, dimensions, self._group.size)
        self.blocks += 1
        self._check_same_batch(list(cuts))
        self._topology.level_rngs()
        with ExitStack() as stack:
            for buffer, dimension in cuts.items():
                if not any(buffer is other for other in left_split or ()):
                    stack.callback(setattr, buffer, "data", buffer.data)
                stretch = buffer.data.chunk(self._group.size, dimension)[self._group.rank]
                buffer.data = stretch.clone(memory_format=torch.contiguous_format)
            watch = SequenceWatch(self._group, {buffer.shape[dimension] for buffer, dimension in cuts.items()}, cuts)
            stack.enter_context(self._watching(watch))
            yield
        self._check_outcome(watch)

    def has_read(self, buffer: Tensor) -> bool:
        """Whether the last block has computed anything from one of its buffers."""
        return self._watch is not None and self._watch.has_read(buffer)

    def backward(self, strategy: Strategy, loss: Tensor, weight: float | None, options: dict[str, Any]) -> None:
        """`strategy.backward`, for a loss that may be that of a stretch."""
        self._check_backward()
        if weight == 0 and self.is_splitting:
            with empty_loss.without_nan(loss):
                strategy.backward(loss, None, options)
        else:
            strategy.backward(loss, weight, options)

    def _check_backward(self) -> None:
        watch = self._watch
        if watch is not None and self.is_splitting:
            self._check_outcome(watch)
        elif watch is not None and watch.awaits_backward and self._is_training:
            raise ConfigurationError(
                "The forward pass ran inside maybe_context_parallel, and the backward pass needs the split sequence "
                "too. Call backward() inside the block, or evaluate under torch.no_grad()."
            )
        elif watch is None:
            warn(
                f"{self._group.size} processes are to split each sequence, but all compute the whole of it. Put the "
                "forward and the backward pass inside accelerator.maybe_context_parallel(...).",
                ConfigurationWarning,
            )

    def of_all_stretches(self, rows: Any, are_objects: bool) -> Any:
        """Inside a block, what `gather_for_metrics` has found is that of one stretch. This adds the others' to it."""
        if not self.is_splitting:
            return rows
        are_tensors = not are_objects and all(isinstance(leaf, Tensor | None) for leaf in nested.leaves(rows))
        gather = collectives.gather if are_tensors else collectives.gather_object
        return gather(self._group, rows)

    @contextmanager
    def _watching(self, watch: SequenceWatch) -> Iterator[None]:
        self._watch = watch
        watch.follows_mixing = self.follows_mixing
        self._has_run_model = self._is_training = False
        known: list[Any] = []
        with ExitStack() as stack:
            for model in map(wrappers.bare, self._prepared.models):
                inner = transformers_models.found_in(model)
                known += inner
                stack.enter_context(model.register_forward_pre_hook(self._before_model))
                if not inner:  # transformers' models count from 0 for other ends than positions.
                    stack.enter_context(model.register_forward_pre_hook(self._follow_positions))
                    stack.enter_context(model.register_forward_hook(self._ignore_positions))
            stack.enter_context(TransformersModels(self._group, watch).adapted(known))
            stack.enter_context(watch)
            self.is_splitting = True
            stack.callback(setattr, self, "is_splitting", False)
            yield

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_model(self, *_: Any) -> None:
        self._has_run_model = True
        self._is_training |= torch.is_grad_enabled()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _follow_positions(self, *_: Any) -> None:
        assert self._watch is not None
        self._watch.follows_positions = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _ignore_positions(self, *_: Any) -> None:
        assert self._watch is not None
        self._watch.follows_positions = False

    def _check_outcome(self, watch: SequenceWatch) -> None:
        if self._has_run_model and not watch.has_attended:
            raise ConfigurationError(
                "Inside maybe_context_parallel the model has not called scaled_dot_product_attention, so its tokens "
                "have seen only their own stretch of the sequence. Compute attention with that function."
            )
        if watch.mixing:
            warn(
                f"Inside maybe_context_parallel something {watch.mixing}, or so it seems from the tensor's shape. "
                "This process has only a stretch of it, so the result would not be that of one process. Shift labels "
                "before the block, and let tokens meet only in scaled_dot_product_attention.",
                TrainingWarning,
            )
        if watch.has_counted_from_zero:
            warn(
                "Inside maybe_context_parallel the model takes arange(length) or [:length] of its stretch's length. If "
                "those are its positions, they are wrong on all but the first process. Give the model the positions as "
                "a tensor, and list that in `buffers`.",
                TrainingWarning,
            )

    def _check_same_batch(self, buffers: Sequence[Tensor]) -> None:
        """In the first four blocks, and then in the 8th, the 16th and so on, because it waits for the device."""
        if self.blocks > 4 and self.blocks.bit_count() > 1:
            return
        if len(objects.distinct(self._group, fingerprint([buffer.cpu() for buffer in buffers]))) > 1:
            raise DataError(
                "The processes that split a sequence have passed different buffers to maybe_context_parallel. Take "
                "batches from a prepared loader, or choose them by accelerator.data_parallel_rank."
            )


def _checked_cuts(buffers: Any, dimensions: Any, ranks: int) -> dict[Tensor, int]:
    """Each tensor once, with the dimension of its sequence."""
    are_lists = isinstance(buffers, Collection) and isinstance(dimensions, Collection)
    if not are_lists or isinstance(buffers, Tensor) or not buffers or len(buffers) != len(dimensions):
        raise ConfigurationError(
            "maybe_context_parallel needs a list of tensors as `buffers`, and as `buffer_seq_dims` a list with the "
            "dimension of the sequence in each."
        )
    cuts: dict[Tensor, int] = {}
    for number, (buffer, given) in enumerate(zip(buffers, dimensions, strict=True)):
        checks.instance(f"buffers[{number}]", buffer, Tensor)
        dimension = checks.integer(f"buffer_seq_dims[{number}]", given, -buffer.ndim, buffer.ndim - 1) % buffer.ndim
        length = buffer.shape[dimension]
        if length % ranks or length < 2 * ranks:
            raise DataError(
                f"buffers[{number}] has a sequence of {length} tokens, which {ranks} processes cannot split into equal "
                f"stretches of at least 2. Pad it to {max(-(-length // ranks), 2) * ranks}, as a collator does with "
                f"pad_to_multiple_of={2 * ranks}."
            )
        if buffer.requires_grad:
            raise ConfigurationError(
                f"buffers[{number}] requires a gradient, which cutting it in place would lose. List the tensors that "
                "it is computed from, and compute it inside the block."
            )
        if cuts.setdefault(buffer, dimension) != dimension:
            raise ConfigurationError(f"buffers[{number}] is listed twice, with different dimensions. List it once.")
    return cuts
