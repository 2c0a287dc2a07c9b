"""The norm of sharded gradients, with the bits that torch gives for whole ones.

A sum over the ranks would depend on where the tensors are cut. So each tensor is put together on one rank, where torch
takes its norm. The ranks take turns, so each sends its shards once, and holds about one tensor at a time.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import get_total_norm

from paceline.core import dtensor
from paceline.distributed.process import Runtime

_BUCKET = 1 << 20
"""The elements up to which small tensors travel together."""
_ALIGNMENT = 64
"""In elements. On a GPU the order of a sum depends on a tensor's address, modulo at most this."""


def total_norm(group: Runtime, placed: Sequence[tuple[Tensor, int]], order: float) -> Tensor:
    """`get_total_norm` of the whole gradients, some of which `group` has cut by rows. All its ranks must call this.

    With each gradient comes the offset in its buffer that it would have in an unsharded run.
    """
    gradients = [gradient for gradient, _ in placed]
    sharded = [number for number, gradient in enumerate(gradients) if dtensor.is_sharded(gradient)]
    found = torch.zeros(len(gradients), dtype=torch.float64, device=group.device)
    buckets = _buckets(sharded, [gradient.numel() for gradient in gradients])
    while turn := list(islice(buckets, group.size)):
        turn += [[]] * (group.size - len(turn))
        pieces = _bring_together(group, [[gradients[number] for number in bucket] for bucket in turn])
        for number, of_tensor in zip(turn[group.rank], pieces, strict=True):
            found[number] = get_total_norm([_joined(of_tensor, *placed[number])], order)
    if sharded:
        dist.all_reduce(found, group=group.group_for(found))  # One rank has each norm, and the others add 0.
    norms = [
        norm.to(gradient.dtype) if dtensor.is_sharded(gradient) else get_total_norm([_moved(gradient, offset)], order)
        for norm, (gradient, offset) in zip(found, placed, strict=True)
    ]
    return get_total_norm(norms, order)


def _buckets(numbers: list[int], sizes: list[int]) -> Iterator[list[int]]:
    bucket: list[int] = []
    used = 0
    for number in numbers:
        if bucket and used + sizes[number] > _BUCKET:
            yield bucket
            bucket = []
            used = 0
        bucket.append(number)
        used += sizes[number]
    if bucket:
        yield bucket


def _bring_together(group: Runtime, buckets: list[list[Tensor]]) -> list[Sequence[Tensor]]:
    """Send each rank its bucket. Returns each rank's bytes of each tensor in this one's."""
    shards = [[dtensor.local(gradient).detach().reshape(-1) for gradient in bucket] for bucket in buckets]
    sent = torch.cat([shard.view(torch.uint8) for bucket in shards for shard in bucket]).to(group.device)
    own = buckets[group.rank]
    sizes = [[_bytes_on(rank, gradient, group.size) for gradient in own] for rank in range(group.size)]
    received = sent.new_empty(sum(map(sum, sizes)))
    sent_sizes = [sum(shard.nbytes for shard in bucket) for bucket in shards]
    dist.all_to_all_single(received, sent, list(map(sum, sizes)), sent_sizes, group.group_for(sent))
    pieces = received.split([size for of_rank in sizes for size in of_rank]) if own else ()
    return [pieces[place :: len(own)] for place in range(len(own))]


def _bytes_on(rank: int, gradient: Tensor, ranks: int) -> int:
    rows = gradient.shape[0]
    each = -(-rows // ranks)
    return max(min(each, rows - rank * each), 0) * gradient.shape[1:].numel() * gradient.itemsize


def _joined(pieces: Sequence[Tensor], like: Tensor, offset: int) -> Tensor:
    whole = _empty_at(offset, like, pieces[0].device)
    torch.cat(list(pieces), out=whole.view(torch.uint8))
    return whole.view(like.shape)


def _moved(gradient: Tensor, offset: int) -> Tensor:
    return _empty_at(offset, gradient, gradient.device).view(gradient.shape).copy_(gradient.detach())


def _empty_at(offset: int, like: Tensor, device: torch.device) -> Tensor:
    start = offset % _ALIGNMENT
    return torch.empty(start + like.numel(), dtype=like.dtype, device=device)[start:]
