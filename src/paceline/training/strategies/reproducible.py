"""Updates whose bits do not depend on the number of processes. This takes the place of DDP."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, Parameter, SyncBatchNorm

from paceline.config import environment
from paceline.core import nested, rng
from paceline.core.errors import ConfigurationError
from paceline.distributed import collectives, objects
from paceline.distributed.process import Runtime
from paceline.loop.batch_info import Window
from paceline.training.strategies import ordered_sum
from paceline.training.strategies.gradient_rows import Rows
from paceline.training.wrappers import persistent_buffers

Sums = dict[str, Tensor]
"""All gradients of one type in one row, by the name of the type."""
Parameters = Callable[[], list[Parameter]]


@dataclass
class Update:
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


class Reproducible:
    _rows: Rows | None = None
    """Kept for an update, because walking a model's modules takes as long as copying a small one's gradients."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.update = Update()
        self._awaits_backward = False
        fix_numerics()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_rows": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        fix_numerics()

    def adopt(self, model: Module) -> None:
        """Start all ranks from the main one's weights."""
        if any(isinstance(module, SyncBatchNorm) for module in model.modules()):
            raise ConfigurationError(
                "reproducible=True cannot train with SyncBatchNorm, whose statistics depend on the number of "
                "processes. Use BatchNorm, GroupNorm or LayerNorm."
            )
        collectives.broadcast(self._runtime, [*model.parameters(), *model.buffers()], 0)

    def enter(self, window: Window, key: int, models: Sequence[Module], again: bool) -> None:
        """Give a micro-batch the randomness and the buffers that it has on any number of processes."""
        if again or self._awaits_backward or window.step != self.update.steps:
            raise ConfigurationError(
                "With reproducible=True every batch must enter accumulate() once and call backward() once. To leave a "
                "batch out, call backward(loss, weight=0)."
            )
        self._awaits_backward = True
        if window.step == 0:
            self.update.key = key
            self.update.buffers_before = [buffer.clone() for buffer in _buffers(models)]
        else:
            _set_buffers(models, self.update.buffers_before)
        rng.seed_loop(rng.derive(key, "accumulate"), self._runtime.device)

    def next_factor(self, weight: float, window: Window, parameters: Parameters) -> float:
        if not self._awaits_backward:
            raise ConfigurationError(
                "With reproducible=True each micro-batch has one backward(). Add the losses, and call it once."
            )
        if not self.update.estimate:
            self.update.estimate = window.size * (objects.share(self._runtime, weight) or 1.0)
        if self._rows is None:
            self._rows = Rows(parameters(), self._runtime.size)
        else:
            self._rows.check(parameters() if window.closes else self._rows.known)
        self._rows.drop_gradients()
        return weight / self.update.estimate

    def collect(self, weight: float, window: Window, models: Sequence[Module]) -> None:
        """Take a micro-batch's gradients. After the last one, leave the update's mean in the parameters."""
        self._awaits_backward = False
        update, rows, micro_batch = self.update, self._rows, window.micro_batches[self._runtime.rank]
        assert rows is not None
        update.steps += 1
        if micro_batch is None or not weight:
            rows.drop_gradients()
        if micro_batch is not None:
            update.weights.append(weight)
            if len(update.used) < len(rows.trained):
                update.used.update(rows.used())
            ordered_sum.fold(update.partial, (0, micro_batch), rows.take(), window.size, _add)
        if micro_batch == 0 and update.buffers_before:
            update.buffers_after = [buffer.clone() for buffer in _buffers(models)]
        if window.closes:
            self.update, self._rows = Update(), None
            self._finish(update, window, rows, models)

    def state(self) -> dict[str, Any]:
        return dict(vars(self.update))

    def load_state(self, state: dict[str, Any]) -> None:
        self.update, self._awaits_backward = Update(**nested.send_to_device(state, self._runtime.device)), False
        self._rows = None

    def _finish(self, update: Update, window: Window, rows: Rows, models: Sequence[Module]) -> None:
        runtime = self._runtime
        reports = objects.exchange(runtime, (list(update.partial), update.weights, update.used, update.key))
        total = math.fsum(weight for _, weights, _, _ in reports for weight in weights) or update.estimate
        self.update.estimate = total
        means = {}
        for name, (like, length) in rows.shapes().items():
            own = [sums.pop(name) for sums in update.partial.values()]
            row = self._sum(own, [nodes for nodes, *_ in reports], window.size, like, length)
            means[name] = row.mul_(update.estimate / total)
        rows.give(means, {at for _, _, numbers, _ in reports for at in numbers})
        if update.buffers_before:
            _set_buffers(models, objects.share(runtime, update.buffers_after))
        # The optimizer may draw too, and must draw the same on every rank.
        rng.seed_loop(rng.derive(reports[0][3], "update"), runtime.device)

    def _sum(
        self, own: list[Tensor], nodes: list[list[ordered_sum.Node]], leaves: int, like: Tensor, length: int
    ) -> Tensor:
        """Each rank finishes the tree for one slice of the row, so the traffic is near an all-reduce's."""
        runtime = self._runtime
        if runtime.size == 1:
            return own[0]
        width, group = length // runtime.size, runtime.group_for(like)
        received = like.new_empty(sum(map(len, nodes)), width)
        if len(own) == 1:
            sent = own[0].view(runtime.size, width)
        else:
            sent = (
                torch.stack([row.view(runtime.size, width) for row in own], 1).view(-1, width) if own else received[:0]
            )
        dist.all_to_all_single(received, sent, list(map(len, nodes)), [len(own)] * runtime.size, group)
        partial: dict[ordered_sum.Node, Tensor] = {}
        for node, values in zip((node for some in nodes for node in some), received, strict=True):
            ordered_sum.fold(partial, node, values, leaves, Tensor.add_)
        (finished,) = partial.values()
        row = like.new_empty(runtime.size, width)
        dist.all_gather(list(row), finished, group)
        return row.view(-1)


def fix_numerics() -> None:
    """Launchers give a lone process all cores and several processes one each, and the count changes the bits."""
    torch.set_num_threads(environment.number("OMP_NUM_THREADS", 1))
    environment.set_default("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False


def numerics(device: torch.device) -> dict[str, Any]:
    """What decides the bits, apart from the script."""
    if device.type == "cpu":
        kind = f"cpu ({torch.backends.cpu.get_cpu_capability()})"
    else:
        kind = getattr(torch.get_device_module(device), "get_device_name", str)(device)
    return {
        "torch": str(torch.__version__),
        "device": kind,
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }


def _add(left: Sums, right: Sums) -> Sums:
    return {name: row.add_(right[name]) for name, row in left.items()}


def _buffers(models: Sequence[Module]) -> list[Tensor]:
    return [buffer for model in models for buffer in persistent_buffers(model).values()]


def _set_buffers(models: Sequence[Module], values: Sequence[Tensor]) -> None:
    if values:
        for buffer, value in zip(_buffers(models), values, strict=True):
            buffer.detach().copy_(value)
