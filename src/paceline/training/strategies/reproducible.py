"""Updates whose bits do not depend on the number of processes. This takes the place of DDP.

An update is a fixed list of micro-batches, whichever ranks compute them:

1. `begin_micro_batch` seeds the generators by the micro-batch's place, and gives it the buffers of the update's start.
2. `loss_factor` divides its weight by an estimate of the total, which all ranks share.
3. `backward` moves its gradients out of the parameters, into a leaf of the tree of sums.
4. After the last one the ranks finish the tree, correct the estimate, and put the mean into the parameters. The buffers
   become those that micro-batch 0 left.

A micro-batch may have one `accumulate()` block for each of several models, as a GAN's has. Each block has its own sums.
An earlier block's optimizer steps in an update's last micro-batch, which is another one on each number of ranks. So
every block of an update is given the weights and buffers of the update's start, unless it has only one micro-batch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter, SyncBatchNorm
from torch.optim import Optimizer

from paceline.config import environment
from paceline.core import dtensor, nested, rng
from paceline.core.errors import ConfigurationError
from paceline.distributed import collectives, objects
from paceline.distributed.topology import Topology
from paceline.loop.batch_info import BatchInfo, Window
from paceline.loop.iteration import Iteration
from paceline.loop.state import Loop
from paceline.training import wrappers
from paceline.training.optimizer import parameters_of
from paceline.training.prepared import Prepared
from paceline.training.strategies import exact_steps, ordered_sum, unit_inputs
from paceline.training.strategies.base import ModelSettings, SingleProcessStrategy
from paceline.training.strategies.blocks import Blocks
from paceline.training.strategies.gradient_rows import GradientRows

Sums = dict[str, Tensor]
"""All gradients of one type in one row, by the name of the type."""

_STORED_KEYS = ("estimate", "steps", "key", "weights", "partial", "used", "buffers_before", "buffers_after")
_STORED_IF_SHARDED = ("shard_trees", "used_shards")

CAME_SHARDED = (
    "reproducible=True cannot train a model that is sharded already. Prepare a whole one, and pass an fsdp_plugin."
)


@dataclass
class OpenUpdate:
    """One rank's part in the update that is being accumulated."""

    estimate: float = 0.0
    """Of the total weight: the last update's, or else from micro-batch 0. It keeps fp16 gradients in range."""
    steps: int = 0
    key: int = 0
    """Of this rank's first micro-batch."""
    weights: list[float] = field(default_factory=list)
    partial: dict[ordered_sum.Node, Sums] = field(default_factory=dict)
    used: set[int] = field(default_factory=set)
    """The parameters that have had a gradient."""
    buffers_before: list[Tensor] = field(default_factory=list)
    buffers_after: list[Tensor] = field(default_factory=list)
    shard_trees: dict[int, dict[ordered_sum.Node, Tensor | None]] = field(default_factory=dict)
    """The partial sums of this rank's shards, by the number of their unit."""
    used_shards: set[int] = field(default_factory=set)

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        return {key: getattr(self, key) for key in (*_STORED_KEYS, *(_STORED_IF_SHARDED if self.shard_trees else ()))}


class ShardSums:
    """Sums the gradients of sharded parameters along the same tree. This base is for a run that has none."""

    def whole_among(self, parameters: list[Parameter]) -> list[Parameter]:
        """Those that are not summed here."""
        return parameters

    def trained_shards(self, begins_update: bool) -> list[Parameter]:
        """Those that are. Raises if they have changed inside an update."""
        return []

    def differentiate(
        self, loss: Tensor, options: dict[str, Any], update: OpenUpdate, window: Window, weight: float
    ) -> None:
        """Run a backward pass, and move the shards' gradients into the update."""
        loss.backward(**options)

    def give_means(self, update: OpenUpdate, window: Window, factor: float) -> None:
        """Make the finished sums, times `factor`, the shards' gradients."""


class ReproducibleStrategy(SingleProcessStrategy):
    """Sums gradients along a fixed tree."""

    def __init__(self, loop: Loop, topology: Topology, settings: ModelSettings, prepared: Prepared) -> None:
        super().__init__(loop, topology, settings, prepared)
        self.shards = ShardSums()
        self._group = topology.loss
        self._updates = [OpenUpdate()]
        """One for each block of a micro-batch."""
        self._block = 0
        self._blocks = Blocks(prepared)
        self._key = 0
        """Of the micro-batch."""
        self._may_be_followed = False
        """Another block of this micro-batch may come."""
        self._window: Window | None = None
        """Of the micro-batch that awaits its backward pass."""
        self._rows: dict[int, GradientRows] = {}
        """By block. Kept for an update: walking a small model's modules takes as long as copying its gradients."""
        _fix_numerics()

    def prepare(self, model: Module, place: bool, evaluation_mode: bool) -> Module:
        if wrappers.ddp_of(model):
            raise ConfigurationError(
                "reproducible=True sums gradients itself. Prepare the model without DDP around it."
            )
        if any(map(dtensor.is_sharded, model.parameters())):
            raise ConfigurationError(CAME_SHARDED)
        if self._settings.fsdp and not evaluation_mode and list(model.parameters()):
            unit_inputs.imitate_fsdp(wrappers.bare(model), self._settings.fsdp)
        return super().prepare(model, place, evaluation_mode)

    def adopt(self, optimizer: Optimizer) -> None:
        exact_steps.avoid_fused_kernels(optimizer)

    def _replicate(self, model: Module) -> Module:
        check_no_sync_batch_norm(model)
        collectives.broadcast(self._group, [*model.parameters(), *model.buffers()], 0)
        return model

    def begin_micro_batch(self, iteration: Iteration | None, is_reentry: bool, models: Sequence[Any]) -> None:
        assert iteration is not None and iteration.batch_info is not None and iteration.batch_info.window is not None
        window = iteration.batch_info.window
        self._block = self._block + 1 if is_reentry else 0
        is_first = not self._updates[0].estimate or (is_reentry and self._may_be_followed)
        if self._block == len(self._updates):
            self._updates.append(OpenUpdate())
        is_in_turn = self._update.steps == window.step and self._blocks.admits(models, is_reentry)
        has_skipped_block = not is_reentry and any(update.steps not in (0, window.step) for update in self._updates)
        if self._window is not None or not is_in_turn or has_skipped_block:
            raise ConfigurationError(
                "With reproducible=True every batch of an update must enter accumulate() once for each model, and call "
                "backward() once in it. To leave a batch out, call backward(loss, weight=0)."
            )
        self._window = window
        self._key = iteration.key
        self._blocks.enter(models, is_reentry, window)
        self._may_be_followed = self._block + 1 < len(self._updates) or (is_first and self._blocks.has_more())
        self._begin_buffers(window)
        rng.seed_loop(self._key_for(iteration.key, "accumulate"), self._group.device)

    def end_block(self) -> None:
        self._blocks.use_new_weights()
        if self._may_be_followed:  # What the script draws before the next block must follow the micro-batch.
            rng.seed_loop(rng.derive(self._key, "accumulate", self._block, "after"), self._group.device)

    def loss_factor(self, weight: float, batch: BatchInfo | None) -> float:
        if self._window is None:
            raise ConfigurationError(
                "With reproducible=True each micro-batch has one backward(). Add the losses, and call it once."
            )
        if not self._update.estimate:
            self._update.estimate = self._window.size * (objects.share(self._group, weight) or 1.0)
        shards = self.shards.trained_shards(begins_update=self._block not in self._rows)
        if (rows := self._rows.get(self._block)) is None:
            rows = self._rows[self._block] = GradientRows(self._whole_parameters(), self._group.size)
        else:
            rows.check(self._whole_parameters() if self._window.closes else rows.known)
        if self._block and self._window.closes:
            self._blocks.set_gradients_aside(rows.trained + shards)
        rows.drop_gradients()
        for shard in shards:
            shard.grad = None
        return weight / self._update.estimate

    def backward(self, loss: Tensor, weight: float | None, options: dict[str, Any]) -> None:
        assert weight is not None and self._window is not None
        window = self._window
        self.shards.differentiate(loss, options, self._update, window, weight)
        self._window = None
        self._blocks.use_new_weights()
        self._collect(weight, window, self._rows[self._block])
        if window.closes:
            self._finish(window, self._rows.pop(self._block))
            self._blocks.note_finished(window)

    def replicated_parameters(self) -> dict[str, Parameter]:
        return self._trained_among(
            {id(one) for optimizer in self._prepared.optimizers for one in parameters_of(optimizer)}
        )

    def window_state(self) -> dict[str, Any]:
        first, *later = [update.state() for update in self._updates]
        return super().window_state() | {"reproducible": first | {"later_blocks": later} if later else first}

    def load_window_state(self, state: dict[str, Any]) -> None:
        first = dict(nested.send_to_device(state["reproducible"], self._group.device))
        later = first.pop("later_blocks", [])
        self._updates = [OpenUpdate(**update) for update in (first, *later)]
        self._window = None
        self._block = 0
        self._rows = {}

    @property
    def _update(self) -> OpenUpdate:
        return self._updates[self._block]

    def _whole_parameters(self) -> list[Parameter]:
        return self.shards.whole_among(self._prepared.all_parameters())

    def _key_for(self, key: int, label: rng.Label) -> int:
        return rng.derive(key, label, self._block) if self._block else rng.derive(key, label)

    def _begin_buffers(self, window: Window) -> None:
        update = self._update
        if window.step == 0:
            update.key = self._key
            starts_here = self._block == 0 or window.size == 1
            update.buffers_before = (
                [buffer.clone() for buffer in self._buffers()] if starts_here else self._blocks.buffers
            )
            self._blocks.buffers = update.buffers_before
        if window.step or self._block:
            self._set_buffers(update.buffers_before)

    def _collect(self, weight: float, window: Window, rows: GradientRows) -> None:
        update = self._update
        micro_batch = window.micro_batches[self._topology.data.rank]
        update.steps += 1
        if micro_batch is None or not weight:
            rows.drop_gradients()
        if micro_batch is not None:
            update.weights.append(weight)
            if len(update.used) < len(rows.trained):
                update.used.update(rows.used())
            ordered_sum.fold(update.partial, (0, micro_batch), rows.take(), window.size, _add)
        if micro_batch == 0 and update.buffers_before:
            update.buffers_after = [buffer.clone() for buffer in self._buffers()]

    def _finish(self, window: Window, rows: GradientRows) -> None:
        group = self._group
        update = self._update
        self._updates[self._block] = OpenUpdate()
        reports = objects.exchange(group, (list(update.partial), update.weights, update.used, update.key))
        nodes, weights, used, keys = zip(*reports, strict=True)
        total = math.fsum(weight for of_rank in weights for weight in of_rank) or update.estimate
        self._update.estimate = total
        means = {}
        for name, (like, length) in rows.shapes().items():
            own = [sums.pop(name) for sums in update.partial.values()]
            own_slice = ordered_sum.reduce_scatter(group, own, list(nodes), window.size, like, length)
            means[name] = ordered_sum.all_gather(group, own_slice).mul_(update.estimate / total)
        rows.give(means, set().union(*used))
        self.shards.give_means(update, window, update.estimate / total)
        self._replica_check.note_pass(self.replicated_parameters)
        self._replica_check.note_joint_pass()
        if update.buffers_before:
            after = objects.share(group, update.buffers_after)
            self._set_buffers(self._blocks.merged_buffers(update.buffers_before, after))
        # The optimizer may draw too, and must draw the same on every rank.
        rng.seed_loop(self._key_for(keys[0], "update"), group.device)

    def _buffers(self) -> list[Tensor]:
        return [buffer for model in self._prepared.models for buffer in wrappers.persistent_buffers(model).values()]

    def _set_buffers(self, values: Sequence[Tensor]) -> None:
        if values:
            for buffer, value in zip(self._buffers(), values, strict=True):
                buffer.data.copy_(value)  # A graph that an earlier block made must stay valid.


def check_no_sync_batch_norm(model: Module) -> None:
    """Raise if the model has one."""
    if any(isinstance(module, SyncBatchNorm) for module in model.modules()):
        raise ConfigurationError(
            "reproducible=True cannot train with SyncBatchNorm, whose statistics depend on the number of "
            "processes. Use BatchNorm, GroupNorm or LayerNorm."
        )


def _fix_numerics() -> None:
    """Launchers give a lone process all cores and several processes one each, and the count changes the bits."""
    torch.set_num_threads(environment.number("OMP_NUM_THREADS", 1))
    environment.set_default("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False


def _add(left: Sums, right: Sums) -> Sums:
    return {name: row.add_(right[name]) for name, row in left.items()}
