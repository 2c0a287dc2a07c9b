"""`scaled_dot_product_attention` for sequences that are split over ranks, in the way of DeepSpeed-Ulysses.

An all-to-all trades each rank's stretch of all heads for the whole sequence of some heads. Attention is then the
ordinary kernel, with any mask, and a second all-to-all trades back. Each is the other's backward pass.
"""

import math
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from paceline.core.errors import ConfigurationError
from paceline.distributed import watchdog
from paceline.distributed.process import Runtime

_HEADS = -3
_TOKENS = -2


class Trade(torch.autograd.Function):
    """Cuts one dimension among the ranks, and joins what they send along another."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Runtime, cut: int, joined: int) -> Tensor:
        ctx.way_back = group, joined, cut
        sent = torch.stack(tensor.chunk(group.size, cut)).contiguous()
        received = torch.empty_like(sent)
        with watchdog.waiting():
            dist.all_to_all_single(received, sent, group=group.group_for(sent))
        return torch.cat(received.unbind(), joined)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        return _trade(gradient, *ctx.way_back), None, None, None


def is_trade(node: Any) -> bool:
    """Whether this node of a graph gets gradients from other ranks."""
    return hasattr(node, "way_back")


def attend(
    group: Runtime,
    lengths: Collection[int],
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *options: Any,
    **named: Any,
) -> Tensor:
    """This rank's stretch of the result for the whole sequences. `lengths` are those of the stretches."""
    if query.ndim < 3 or query.shape[_TOKENS] not in lengths or key.shape[_TOKENS] not in lengths:
        raise ConfigurationError(
            f"Inside maybe_context_parallel, attention got queries of shape {tuple(query.shape)} and keys of shape "
            f"{tuple(key.shape)}, but this process has {' or '.join(map(str, sorted(lengths)))} tokens of each "
            "sequence. Pass every input that has the sequence in `buffers`, and run generation, and attention over "
            "anything else, outside the block."
        )
    if query.shape[_HEADS] % group.size:
        raise ConfigurationError(
            f"Context parallelism divides attention's {query.shape[_HEADS]} heads among {group.size} processes, which "
            "leaves a remainder. Use a cp_size or sp_size that divides the heads."
        )
    if attn_mask is not None:
        attn_mask = _own_heads_of(group, _whole_mask(group, attn_mask, query.shape[_TOKENS], key.shape[_TOKENS]))
    by_heads = [_trade(_divisible(one, group.size), group, _HEADS, _TOKENS) for one in (query, key, value)]
    query, key, value = by_heads
    output = functional.scaled_dot_product_attention(query, key, value, attn_mask, *options, **named)
    return _trade(output, group, _TOKENS, _HEADS)


def joined(group: Runtime, stretch: Tensor, dimension: int) -> Tensor:
    """All ranks' stretches as one tensor, without a gradient."""
    own = stretch.detach().contiguous()
    parts = [torch.empty_like(own) for _ in range(group.size)]
    with watchdog.waiting():
        dist.all_gather(parts, own, group.group_for(own))
    return torch.cat(parts, dimension)


def _trade(tensor: Tensor, group: Runtime, cut: int, joined: int) -> Tensor:
    traded: Tensor = Trade.apply(tensor, group, cut, joined)  # type: ignore[no-untyped-call]
    return traded


def _divisible(tensor: Tensor, ranks: int) -> Tensor:
    """Where several query heads share a head of keys, each rank that has one of those gets a copy."""
    copies = ranks // math.gcd(tensor.shape[_HEADS], ranks)
    return tensor if copies == 1 else tensor.repeat_interleave(copies, _HEADS)


def _whole_mask(group: Runtime, mask: Tensor, queries: int, keys: int) -> Tensor:
    """A mask may come whole, or split along one of its two last dimensions."""
    mask = torch.atleast_2d(mask)
    split = [dimension for dimension, length in ((-2, queries), (-1, keys)) if mask.shape[dimension] == length]
    if len(split) == 2 or (split and mask.requires_grad):
        raise ConfigurationError(
            f"Inside maybe_context_parallel, attention got a mask or bias of shape {tuple(mask.shape)}, which covers "
            f"only this process's stretch of the sequence. Pass is_causal=True, or one for all {queries * group.size} "
            f"queries and {keys * group.size} keys."
        )
    return joined(group, mask, split[0]) if split else mask


def _own_heads_of(group: Runtime, mask: Tensor) -> Tensor:
    has_heads = mask.ndim >= 3 and mask.shape[_HEADS] > 1
    return mask.chunk(group.size, _HEADS)[group.rank] if has_heads else mask
