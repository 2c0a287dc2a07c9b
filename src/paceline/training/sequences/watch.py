"""Sees each call into torch while sequences are split. Attention is done over the whole sequence.

Any other call that works along the sequence would see one stretch, and give a wrong result with no error. Those that
can be told are refused. Counting positions from 0 may be such a fault, and is noted, as is what `mixing` finds.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from paceline.core.errors import ConfigurationError, UnsupportedError
from paceline.distributed.process import Runtime
from paceline.training.sequences import attention, mixing

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_ALONG_LAST_DIMENSION = (
    *(torch.conv_transpose1d, functional.avg_pool1d, functional.max_pool1d, functional.adaptive_avg_pool1d),
    *(functional.group_norm, functional.instance_norm),
)
_SOFTMAX = (functional.softmax, torch.softmax, Tensor.softmax)
_ADDING = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__)


class SequenceWatch(TorchFunctionMode):
    """One block of `maybe_context_parallel`."""

    def __init__(self, group: Runtime, lengths: Collection[int], buffers: Collection[Tensor]) -> None:
        super().__init__()
        self._group = group
        self._lengths = lengths
        self._unread = {id(buffer): buffer for buffer in buffers}
        self.has_attended = False
        self.awaits_backward = False
        """Attention has run since the last backward pass."""
        self.follows_positions = False
        """Whether to look for positions that are counted from 0."""
        self._counts_from_zero: list[Tensor] = []
        self.follows_mixing = True
        """Whether to look for calls that seem to work along the sequence."""
        self.mixing: str | None = None
        """What the first of those does."""

    def has_read(self, buffer: Tensor) -> bool:
        """Whether a tensor has been computed from this one."""
        return id(buffer) not in self._unread

    @contextmanager
    def not_reading(self) -> Iterator[None]:
        """What is computed inside does not count for `has_read`."""
        unread = dict(self._unread)
        yield
        self._unread = unread

    @contextmanager
    def not_following_mixing(self) -> Iterator[None]:
        """What is computed inside is known to be right, or has been looked at before."""
        before = self.follows_mixing
        self.follows_mixing = False
        try:
            yield
        finally:
            self.follows_mixing = before

    @property
    def has_counted_from_zero(self) -> bool:
        """Whether this rank has numbered its tokens as if they began the sequence, although they do not."""
        return bool(self._counts_from_zero)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(func, types, args, kwargs or {})

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _call(self, func: Callable[..., Any], types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is functional.scaled_dot_product_attention:
            self.has_attended = self.awaits_backward = True
            return attention.attend(self._group, self._lengths, *args, **kwargs)
        # torch turns the watch off during the call that it reports, and these have attention inside.
        if func is Tensor.backward:
            return self._backward(*args, **kwargs)
        if func in (functional.multi_head_attention_forward, torch.autograd.grad):
            return self._call_watched(func, types, args, kwargs)
        if func is torch.autograd.backward:
            return self._backward_of_several(*args, **kwargs)
        if args and self._works_along_sequence(func, kwargs, *args):
            raise ConfigurationError(
                f"Inside maybe_context_parallel, {func.__name__} works along the sequence, of which this process has "
                "only a stretch. Tokens may meet only in scaled_dot_product_attention. For nn.MultiheadAttention, pass "
                "need_weights=False."
            )
        result = func(*args, **kwargs)
        if self.follows_mixing and self.mixing is None:
            self.mixing = mixing.described(func, args, kwargs, self._lengths)
        if self._unread and isinstance(result, Tensor):
            for argument in (*args, *kwargs.values()):
                if argument is not result:
                    self._unread.pop(id(argument), None)
        if self.follows_positions and self._group.rank > 0:
            self._note_counting(func, args, result)
        return result

    def _backward(self, loss: Tensor, gradient: Tensor | None = None, *options: Any, **named: Any) -> None:
        self._backward_of_several(loss, gradient, *options, **named)

    def _backward_of_several(self, tensors: Any, grad_tensors: Any = None, *options: Any, **named: Any) -> None:
        """Checkpointed blocks run again in there. torch does not report a call that has edges in place of tensors."""
        losses = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        edges = [torch.autograd.graph.get_gradient_edge(loss) for loss in losses]
        with self.not_following_mixing(), self:
            torch.autograd.backward(edges, grad_tensors, *options, **named)
        self.awaits_backward = False

    def _call_watched(self, func: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        redispatch = getattr(torch.overrides, "redispatch_function", None)
        if redispatch is None:
            raise UnsupportedError(
                f"Inside maybe_context_parallel, {func.__name__} needs torch 2.13, and this is {torch.__version__}."
            )
        with self:
            return redispatch(func, types, args, kwargs)

    def _works_along_sequence(self, func: Any, named: dict[str, Any], first: Any, *others: Any) -> bool:
        if func in _RECURRENT:
            return first.ndim < 3 or any(length in self._lengths for length in first.shape[:2])
        if func in _SOFTMAX:
            is_square = first.ndim >= 3 and first.shape[-1] in self._lengths and first.shape[-2] in self._lengths
            return is_square and (first.ndim > 3 or self.follows_positions)
        # A causal convolution may have padded the stretch.
        padding = _kernel_width(*others, **named) - 1 if func is torch.conv1d else 0
        if padding or func in _ALONG_LAST_DIMENSION or (func is functional.batch_norm and named.get("training")):
            return first.ndim == 3 and not {first.shape[-1], first.shape[-1] - padding}.isdisjoint(self._lengths)
        return False

    def _note_counting(self, func: Any, args: tuple[Any, ...], result: Any) -> None:
        """`arange(length)` to which no offset is added, or `table[:length]`."""
        if func in _ADDING:
            self._counts_from_zero = [one for one in self._counts_from_zero if all(one is not arg for arg in args)]
        elif func is torch.arange and any(args in ((length,), (0, length)) for length in self._lengths):
            self._counts_from_zero.append(result)
        elif func is Tensor.__getitem__ and self._takes_first_rows(*args) and result.numel() < args[0].numel():
            self._counts_from_zero.append(args[0])

    def _takes_first_rows(self, table: Tensor, index: Any) -> bool:
        parts = index if isinstance(index, tuple) else (index,)
        firsts = [slice(length) for length in self._lengths]
        return table.grad_fn is None and any(isinstance(part, slice) and part in firsts for part in parts)


def _kernel_width(weight: Tensor, *_: Any, **__: Any) -> int:
    return weight.shape[-1]
