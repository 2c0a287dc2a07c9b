"""The component for `LocalSGD`. The models' files have the main rank's weights, and this has the other ranks'.

Its part `local_sgd` is in each checkpoint of a run that has used `LocalSGD`. It is applied after the models, the
schedulers and the loss scale, which it corrects.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from paceline.checkpoint.components.base import Capture, Component, LoadOptions, Restore, SavedCheckpoint
from paceline.checkpoint.components.position import DataPosition
from paceline.core.fingerprint import fingerprint
from paceline.loop.resume_point import Resume
from paceline.storage import codec
from paceline.training import local_rounds
from paceline.training.engine import Engine
from paceline.training.local_rounds import Round

PART = "local_sgd"


@dataclass
class LocalRounds(Component):
    """It is captured after `data`."""

    engine: Engine
    rounds: dict[int, Round]
    """By the model's place among the prepared ones."""
    data: DataPosition

    def capture(self, capture: Capture) -> None:
        if not self.rounds:
            return
        loop = self.engine.loop
        state: dict[str, Any] = {"rounds": {number: self._state_of(number, one) for number, one in self.rounds.items()}}
        state["followers"] = self._followers(capture)
        # Each rank has its own overflows, which hold back its schedule, and its own loss, which that may follow.
        state["schedulers"] = [scheduler.saved_state() for scheduler in self.engine.prepared.schedulers]
        if loop.scaling:
            state["scaler"] = loop.scaling.scaler.state_dict()
        capture.snapshot.own[PART] = codec.encode(state, "LocalSGD")
        capture.snapshot.why_not_alone = "Under LocalSGD each process has a state of its own. Call it on all of them."

    def _followers(self, capture: Capture) -> dict[str, torch.Tensor]:
        """The weights that are never averaged and are not the main rank's, such as a moving average of this rank's."""
        prepared = self.engine.prepared
        trained = (local_rounds.trained_parameters(prepared.models[number]) for number in self.rounds)
        averaged = {id(parameter) for named in trained for parameter in named.values()}
        others = {
            name: parameter.detach()
            for name, parameter in prepared.named_parameters().items()
            if not (id(parameter) in averaged or parameter.is_meta or is_lazy(parameter))
        }
        if not others or self.engine.strategy.has_shards:
            return {}
        digests = {name: fingerprint(values) for name, values in others.items()}
        mains = capture.of_main_rank(PART, digests)
        return {name: values for name, values in others.items() if digests[name] != mains.get(name)}

    def _state_of(self, number: int, current: Round) -> dict[str, Any]:
        loop = self.engine.loop
        now = local_rounds.moment(loop)
        comes_back_here = self.data.point.resume is Resume.AT_SAVE
        current.saved_at = None if comes_back_here else now
        is_apart = current.is_apart(loop)
        skips_rest_of_epoch = self.data.point.resume is Resume.NEXT_EPOCH
        has_own_weights = is_apart and self.engine.topology.world.rank > 0
        parameters = local_rounds.trained_parameters(self.engine.prepared.models[number]) if has_own_weights else {}
        return {
            "steps": current.steps,
            "to_repeat": current.steps_there if comes_back_here and current.stepped_at == now else 0,
            "apart": is_apart,
            "cut_off": current.is_cut_off or (skips_rest_of_epoch and current.ends_with_epoch(loop)),
            "weights": {name: parameter.detach() for name, parameter in parameters.items()},
        }

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        if PART not in saved.info["parts"]:
            return Restore(lambda: self._restore_rounds({}))
        if saved.is_resized:
            return self._plan_for_other_ranks(saved, options)
        own = saved.reader.of_rank(PART, self.engine.topology.world.rank)

        def apply() -> None:
            self._restore_rounds(own["rounds"])
            for number, state in own["rounds"].items():
                for parameter, values in self._pairs(number, state["weights"]):
                    parameter.detach().copy_(values)
            named = self.engine.prepared.named_parameters()
            for name, values in own.get("followers", {}).items():
                if name in named:
                    named[name].detach().copy_(values)
            self._restore_scale_and_schedules(own, options)

        return Restore(apply)

    def _plan_for_other_ranks(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        """The round ends early."""
        files = saved.info["parts"][PART]
        is_apart = any(state["apart"] for state in saved.reader.of_rank(PART, 0)["rounds"].values())
        totals: dict[int, dict[str, torch.Tensor]] = {}
        followers: list[str] = []
        for file in files[1:]:
            part = saved.reader.part(PART, file, copy=False)
            followers += part.get("followers", ())
            for number, state in part["rounds"].items():
                sums = totals.setdefault(number, {})
                for name, values in state["weights"].items():
                    sums[name] = sums.get(name, 0) + values.to(torch.promote_types(values.dtype, torch.float32))

        def apply() -> None:
            self._restore_rounds({})
            for number, sums in totals.items():
                for parameter, whole in self._pairs(number, sums):
                    others = saved.resharder.like(whole, parameter) if saved.resharder else whole
                    parameter.detach().copy_((parameter.detach() + others.to(parameter.device)) / len(files))

        changes = ["the mean of their weights"] * is_apart
        if self.engine.prepared.optimizers and options.restores("optimizers"):
            changes.append("the main one's optimizer state")
        if followers:
            changes.append(f"the main one's copy of the weights that are never averaged, such as {followers[0]}")
        warning = f"LocalSGD ran on {len(files)} processes. This run goes on from {' and '.join(changes)}."
        return Restore(apply, [warning] if changes else [])

    def _pairs(self, number: int, saved: dict[str, torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """A script that only evaluates may have fewer models, and with `strict=False` other names."""
        named = self.engine.prepared.named_parameters()
        return [(named[key], values) for name, values in saved.items() if (key := f"{number}.{name}") in named]

    def _restore_rounds(self, states: dict[int, dict[str, Any]]) -> None:
        for number in range(len(self.engine.prepared.models)):
            if number in states or number in self.rounds:
                state = states.get(number, {"steps": 0, "to_repeat": 0, "apart": False, "cut_off": False})
                current = self.rounds.setdefault(number, Round())  # A `LocalSGD` may hold it.
                current.steps = state["steps"]
                current.to_repeat = state["to_repeat"]
                current.was_apart = state["apart"]
                current.is_cut_off = state["cut_off"]
                current.work = None if current.work is None else self.engine.loop.work

    def _restore_scale_and_schedules(self, own: dict[str, Any], options: LoadOptions) -> None:
        engine = self.engine
        if engine.loop.scaling and "scaler" in own and options.restores("loaders"):
            engine.loop.scaling.load_state_dict(own["scaler"], engine.topology.world.device)
        if options.restores("schedulers"):
            for scheduler, state in zip(engine.prepared.schedulers, own.get("schedulers", ()), strict=False):
                scheduler.load_saved_state(state)
