"""The components by which a resume departs from the saved run, because the script asks for that. They store nothing."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from paceline.checkpoint.components.base import Capture, Component, LoadOptions, Restore, SavedCheckpoint
from paceline.checkpoint.components.position import DataPosition
from paceline.core.errors import ResumeError
from paceline.data.loader import cursor_of
from paceline.training.engine import Engine
from paceline.training.origin import Options, options_of

_SCALED_WITH_RATE = ("max_lr", "min_lr")


@dataclass
class ScriptsHyperparameters(Component):
    """Where the script now builds an optimizer with another option than the saved run did, the new one counts."""

    engine: Engine
    registered: list[Any]

    def capture(self, capture: Capture) -> None:
        pass

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        optimizers = self.engine.prepared.optimizers
        asked = [[self._asked(one, place) for place in range(len(one._origin.options))] for one in optimizers]

        def apply() -> None:
            for optimizer, groups in zip(optimizers, asked, strict=True):
                built = optimizer._origin.loaded_options or list(map(options_of, optimizer.param_groups))
                for place, (now, then) in enumerate(zip(groups, built, strict=False)):
                    self._change(optimizer, place, now, then)
                optimizer._origin.loaded_options = None

        return Restore(apply)

    @staticmethod
    def _asked(optimizer: Any, place: int) -> Options:
        group = optimizer.param_groups[place]
        return dict(optimizer._origin.options[place]) | (
            {"lr": options_of(group)["lr"]} if "initial_lr" in group else {}
        )

    def _change(self, optimizer: Any, place: int, now: Options, then: Options) -> None:
        group = optimizer.param_groups[place]
        then = then | ({"lr": options_of(group)["lr"]} if "initial_lr" in group else {})
        for name in now.keys() - {"lr"}:
            if now[name] != then.get(name, now[name]):
                _set(group, name, now[name])
        if now.get("lr") is None or now["lr"] == then.get("lr", now["lr"]):
            return
        self._change_rate(optimizer, place, now["lr"], then["lr"])

    def _change_rate(self, optimizer: Any, place: int, now: float, then: float) -> None:
        """A schedule goes on from its place, on the curve that starts from the new rate."""
        group = optimizer.param_groups[place]
        schedulers = list(self._schedulers_of(optimizer))
        begun = (one for one in schedulers if getattr(one, "last_epoch", 0) >= 0 and not hasattr(one, "_schedulers"))
        floor = getattr(next(begun, None), "eta_min", 0)  # Of those in a sequence, the later ones come first.
        share = (float(group["lr"]) - floor) / (then - floor) if then != floor else 1
        _set(group, "lr", floor + share * (now - floor))
        if "initial_lr" in group:
            _set(group, "initial_lr", now)
        for name in group.keys() & _SCALED_WITH_RATE if then else ():
            _set(group, name, group[name] * now / then)
        for scheduler in schedulers:
            if hasattr(scheduler, "max_lrs") and then:
                scheduler.max_lrs[place] *= now / then
            for name, value in (("base_lrs", now), ("base_values", now), ("_last_lr", group["lr"])):
                if place < len(vars(scheduler).get(name, ())):
                    vars(scheduler)[name][place] = float(value)

    def _schedulers_of(self, optimizer: Any) -> Iterator[Any]:
        waiting = [*(one.scheduler for one in self.engine.prepared.schedulers), *self.registered]
        while waiting:
            scheduler = waiting.pop()
            if getattr(scheduler, "optimizer", None) in (optimizer, optimizer.optimizer):
                waiting += getattr(scheduler, "_schedulers", [])
                yield scheduler


def _set(group: dict[str, Any], name: str, value: Any) -> None:
    if isinstance(group.get(name), torch.Tensor):
        group[name].fill_(value)
    else:
        group[name] = tuple(value) if isinstance(value, list) else value


@dataclass
class SchedulersRates(Component):
    """Where only one of optimizers and schedulers is loaded, the learning rates are the schedulers'."""

    engine: Engine

    def capture(self, capture: Capture) -> None:
        pass

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        schedulers = [one.scheduler for one in self.engine.prepared.schedulers]

        def apply() -> None:
            for scheduler in schedulers:
                for name, attribute in (("lr", "_last_lr"), ("initial_lr", "base_lrs")):
                    for group, rate in zip(
                        scheduler.optimizer.param_groups, getattr(scheduler, attribute, ()), strict=False
                    ):
                        _set(group, name, float(rate))

        return Restore(apply)


@dataclass
class SkippedBatches(Component):
    """The training loaders leave out their next batches. It is planned after `data`."""

    engine: Engine
    data: DataPosition

    def capture(self, capture: Capture) -> None:
        pass

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        states = self.data.plan.states
        trained = [ordinal for ordinal, state in states.items() if state.trains]
        chosen = trained or [ordinal for ordinal, state in states.items() if state.position.started] or list(states)
        loaders = [loader for loader in self.data.loaders.all() if cursor_of(loader).ordinal in chosen]
        if not loaders or (len(loaders) > 1 and not trained):
            raise ResumeError("skip_batches needs the loader that the run has trained on. Prepare it before resume().")
        steps = self.engine.loop.num_steps
        if self.engine.global_batch_size and options.skip_batches % steps:
            raise ResumeError(f"With global_batch_size, skip whole updates: here a multiple of {steps} batches.")

        def apply() -> None:
            for loader in loaders:
                cursor_of(loader).leave_out(loader, options.skip_batches)

        return Restore(apply)
