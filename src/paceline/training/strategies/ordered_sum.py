"""Summing along one fixed binary tree, so that the bits do not depend on which rank holds which leaves.

Each rank `fold`s its leaves as far as it has their siblings. `reduce_scatter` then has each rank finish the tree for
one slice of the values, and `all_gather` joins the slices. The traffic is near an all-reduce's.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.distributed.process import Runtime

T = TypeVar("T")

Node = tuple[int, int]
"""A level and an index. It covers the leaves from index << level up to (index + 1) << level."""


def fold(partial: dict[Node, T], node: Node, value: T, leaves: int, add: Callable[[T, T], T]) -> None:
    """Put a node's sum into `partial`, and merge it upwards for as long as its sibling is there."""
    level, index = node
    while 1 << level < leaves:
        if (index ^ 1) << level < leaves:
            if (level, index ^ 1) not in partial:
                break
            sibling = partial.pop((level, index ^ 1))
            value = add(sibling, value) if index & 1 else add(value, sibling)
        level += 1
        index >>= 1
    partial[level, index] = value


def reduce_scatter(
    group: Runtime, own: list[Tensor], nodes: list[list[Node]], leaves: int, like: Tensor, length: int
) -> Tensor:
    """This rank's slice of the tree's sum.

    `nodes` lists each rank's partial sums, and `own` holds this rank's: rows like `like`, whose `length` is a multiple
    of the group's size.
    """
    if group.size == 1:
        return own[0]
    width = length // group.size
    counts = [len(of_rank) for of_rank in nodes]
    received = like.new_empty(sum(counts), width)
    if not own:
        sent = received[:0]
    elif len(own) == 1:
        sent = own[0].view(group.size, width)
    else:
        sent = torch.stack([row.view(group.size, width) for row in own], 1).view(-1, width)
    dist.all_to_all_single(received, sent, counts, [len(own)] * group.size, group.group_for(like))
    partial: dict[Node, Tensor] = {}
    for node, values in zip((node for of_rank in nodes for node in of_rank), received, strict=True):
        fold(partial, node, values, leaves, Tensor.add_)
    (finished,) = partial.values()
    return finished


def all_gather(group: Runtime, own_slice: Tensor) -> Tensor:
    """All ranks' slices as one row."""
    if group.size == 1:
        return own_slice
    slices = own_slice.new_empty(group.size, len(own_slice))
    dist.all_gather(list(slices), own_slice, group.group_for(own_slice))
    return slices.view(-1)
