"""One FSDP unit's reduce-scatter under `reproducible=True`, which adds along the tree of `ordered_sum`.

FSDP hands over a micro-batch's whole gradient, as one row for each rank that holds a shard. Then:

1. An all-to-all moves the rows to those ranks, and adds nothing.
2. Each rank folds what it gets into the tree for its own shard. So the gradients stay in shards.
3. After the update's last micro-batch the replicas, if there are any, finish the tree together.

A unit that ran several times is reduced as often. A leaf is a micro-batch's whole gradient, so the last call sends all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.core import dtensor, torch_private
from paceline.core.errors import ConfigurationError
from paceline.distributed.process import Runtime
from paceline.training.strategies import ordered_sum
from paceline.training.strategies.ordered_sum import Node

Tree = dict[Node, Tensor | None]
"""The partial sums of one shard. None stands for zeros."""

_KEPT_ON_DEVICE = 2
"""The newest partial sums. Each older one is needed half as often as the next, and waits in host memory."""


@dataclass(frozen=True, slots=True)
class Leaves:
    """One step's part in an update, for the ranks that share one copy of the model."""

    numbers: Sequence[int | None]
    """Each rank's micro-batch; None for filling."""
    count: int
    """The update's micro-batches."""
    own_counts: bool
    """This rank's has a weight above 0."""


class OrderedScatter:
    """Has the methods of torch's `ReduceScatter`."""

    def __init__(self, unit: Any, group: Runtime, replicas: Runtime) -> None:
        self._unit = unit
        self._group = group
        self._replicas = replicas
        self.trained: list[Any] = []
        """The shards that have gradients, in the order of FSDP's rows."""
        self.used: list[Any] = []
        """Those that this rank's backward pass has reached."""
        self._sizes: list[int] = []
        """What each takes of a row. FSDP pads the first dimension to a multiple of the ranks."""
        self._gathered: list[Tensor] = []
        self._hooks: list[Any] = []
        self._runs = 0
        """Forward passes whose reduction is still to come."""
        self._tree: Tree = {}
        self._leaves: Leaves | None = None
        """Set during a backward pass."""
        self._has_new_gradients = False
        self.has_reached_shard = False
        """The last backward pass came to a shard itself, and not through the unit."""
        self._held: Tensor | None = None
        """What the calls before the last have brought."""
        self._was_called = False
        self._has_sent = False
        unit.set_custom_reduce_scatter(self)
        unit.set_reduce_scatter_unused_params(True, recurse=False)
        unit.set_requires_all_reduce(False, recurse=False)

    def begin_update(self) -> None:
        """Look at which parameters are trained now."""
        pairs = torch_private.gathered_parameters(self._unit)
        for shard, gathered in pairs:
            gathered.requires_grad_(shard.requires_grad)  # FSDP does this only for a unit that runs.
        self.trained = [shard for shard, _ in pairs if shard.requires_grad]
        self._sizes = [-(-shard.shape[0] // self._group.size) * shard.shape[1:].numel() for shard in self.trained]
        gathered_now = [gathered for shard, gathered in pairs if shard.requires_grad]
        if list(map(id, gathered_now)) == list(map(id, self._gathered)):
            return
        for hook in self._hooks:
            hook.remove()
        self._gathered = gathered_now
        self._hooks = [shard.register_post_accumulate_grad_hook(_drop_gradient) for shard in self.trained]
        self._hooks += [shard.register_hook(self._note_reached_shard) for shard in self.trained]
        self._hooks += [
            gathered.register_post_accumulate_grad_hook(partial(self._note_gradient, shard))
            for shard, gathered in zip(self.trained, gathered_now, strict=True)
        ]

    def note_run(self) -> None:
        """The unit runs forward, in a pass that has gradients."""
        self._runs += self._leaves is None  # Otherwise it is recomputed.

    def begin_backward(self, tree: Tree, leaves: Leaves) -> None:
        """The coming backward pass adds to this tree."""
        self._tree = tree
        self._leaves = leaves
        self._held = None
        self._has_new_gradients = self.has_reached_shard = self._was_called = self._has_sent = False
        self.used.clear()

    def stop_listening(self) -> None:
        """The backward pass is over, or has failed."""
        self._leaves = None
        if self._was_called:
            self._runs = 0

    @property
    def has_missed_gradients(self) -> bool:
        """Whether the last backward pass reached a parameter after the rows were made."""
        return self._has_new_gradients

    def end_backward(self, leaves: Leaves) -> None:
        """Bring the tree up to date. Every rank must call this."""
        if self._was_called and not self._has_sent:  # Some forward pass has had no part in the loss.
            self._send(self._zeros(self._group.size * sum(self._sizes)) if self._held is None else self._held, leaves)
        elif self.trained and not self._has_sent:
            self._fold([None] * self._group.size, leaves)
        self._tree = {}

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A buffer for FSDP."""
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        """Take FSDP's rows. What it then makes of its output, which stays unwritten, is dropped."""
        if self._leaves is None:
            raise ConfigurationError(
                "With reproducible=True a sharded model's gradients must come from accelerator.backward(loss), and not "
                "from loss.backward() or torch.autograd.grad."
            )
        if self._replicas.size > 1:
            output_tensor.data = output_tensor.new_empty(0)  # FSDP would keep it for an all-reduce, which never comes.
        if self._has_sent:
            return
        if self._has_new_gradients:
            self._held = input_tensor if self._held is None else self._held.add_(input_tensor)
        self._has_new_gradients = False
        self._was_called = True
        self._runs -= 1
        if self._runs <= 0:
            self._send(input_tensor if self._held is None else self._held, self._leaves)

    def means(self, tree: Tree, nodes: list[list[Node]], count: int, factor: float) -> list[Any]:
        """The gradient of each trained shard: the finished tree times `factor`. `nodes` has those of each replica."""
        from torch.distributed.tensor import DTensor

        replicas = self._replicas
        width = sum(self._sizes)
        rows = [tree.pop(node) for node in nodes[replicas.rank]]
        sums = [self._zeros(width) if row is None else row.to(self._group.device) for row in rows]
        if padding := -width % replicas.size:
            sums = [torch.nn.functional.pad(row, (0, padding)) for row in sums]
        own_slice = ordered_sum.reduce_scatter(replicas, sums, nodes, count, self._zeros(0), width + padding)
        mean = ordered_sum.all_gather(replicas, own_slice).mul_(factor)
        gradients = []
        for shard, part in zip(self.trained, mean[:width].split(self._sizes), strict=True):
            own = dtensor.local(shard)
            values = part[: own.numel()].view(own.shape)
            spread = DTensor.from_local(
                values, shard.device_mesh, shard.placements, shape=shard.shape, stride=shard.stride()
            )
            gradients.append(spread if spread.device == shard.device else spread.to(shard.device))
        return gradients

    def _note_gradient(self, shard: Tensor, _: Tensor) -> None:
        self.used.append(shard)
        self._has_new_gradients = True

    def _note_reached_shard(self, _: Tensor) -> None:
        self.has_reached_shard = True

    def _send(self, rows: Tensor, leaves: Leaves) -> None:
        self._has_sent = True
        self._held = None
        if not leaves.own_counts:
            rows.zero_()
        received = torch.empty_like(rows)
        dist.all_to_all_single(received, rows, group=self._group.group_for(rows))
        self._fold(received.view(self._group.size, sum(self._sizes)).unbind(), leaves)
        for node, row in self._tree.items():
            if row is not None and row.untyped_storage() is received.untyped_storage():
                self._tree[node] = row.clone()  # A view would keep the rows of all ranks.
        for node, row in list(self._tree.items())[:-_KEPT_ON_DEVICE]:
            self._tree[node] = None if row is None else row.cpu()

    def _fold(self, rows: Sequence[Tensor | None], leaves: Leaves) -> None:
        for number, row in zip(leaves.numbers, rows, strict=True):
            if number is not None:
                ordered_sum.fold(self._tree, (0, number), row, leaves.count, _add)

    def _zeros(self, length: int) -> Tensor:
        return torch.zeros(length, dtype=self.trained[0].dtype, device=self._group.device)


def _drop_gradient(shard: Tensor) -> None:
    shard.grad = None


def _add(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    if left is None or right is None:
        return right if left is None else left
    device = right.device if left.is_cpu else left.device
    return left.to(device).add_(right.to(device))
