"""The component for the prepared optimizers.

The main rank's state is stored once. A rank whose state is another, as under Muon or `ZeroRedundancyOptimizer`, stores
its own as well. On another number of processes each rank gets the entries of all.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import getitem
from typing import Any

import torch

from paceline.checkpoint import fit, loading, optimizer_record, optimizer_state, reshard
from paceline.checkpoint.components import local_rounds
from paceline.checkpoint.components.base import Capture, Component, LoadOptions, Restore, SavedCheckpoint, Undo
from paceline.checkpoint.optimizer_record import Record
from paceline.checkpoint.reshard import Resharder
from paceline.core import differences, dtensor, nested, ties, torch_private
from paceline.core.errors import CheckpointWarning, ResumeError, warn
from paceline.storage import codec
from paceline.training import hidden_state, zero_redundancy
from paceline.training.engine import Engine
from paceline.training.optimizer import PreparedOptimizer, parameters_of

_OWN_PART = "own_optimizers"
_INNER_PART = "inner_optimizers"


@dataclass
class Optimizers(Component):
    """The prepared optimizers."""

    engine: Engine
    has_registered: bool

    def capture(self, capture: Capture) -> None:
        engine = self.engine
        optimizers = engine.prepared.optimizers
        if any(stepped not in optimizers for stepped in engine.loop.stepped_optimizers):
            warn(
                "A copy of a prepared optimizer has been stepped, and is not saved. Pass it and its model to "
                "prepare().",
                CheckpointWarning,
            )
        for number, optimizer in enumerate(optimizers):
            loading.check_loadable(f"Optimizer {number}", optimizer.optimizer)
        states = list(map(whole_state, optimizers))
        self.add_own_states(states, capture)
        if capture.stores_shared_state:
            named = engine.prepared.named_parameters()
            records = [optimizer_record.of(optimizer, named) for optimizer in optimizers]
            self.add_shared_states([reshard.as_stored(engine, one, capture.writes) for one in states], records, capture)

    def add_shared_states(self, states: list[dict[str, Any]], records: list[Record], capture: Capture) -> None:
        """Add what `whole_state` gave for each optimizer, as the state of all ranks."""
        optimizers = self.engine.prepared.optimizers[: len(states)]
        for number, state in enumerate(states):
            capture.snapshot.shared[_part(number)] = codec.encode(state.get("outer", {}), f"Optimizer {number}")
        if inner := {number: state["inner"] for number, state in enumerate(states) if state.get("inner")}:
            capture.snapshot.shared[_INNER_PART] = codec.encode(inner, "An optimizer inside another")
        capture.state["optimizers"] = [type(optimizer.optimizer).__name__ for optimizer in optimizers]
        capture.state["optimizer_records"] = records

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        prepared = self.engine.prepared
        optimizers, lacking = saved.split(prepared.optimizers, prepared)
        kinds = saved.state["optimizers"]
        fit.check_count("optimizers", len(kinds), len(optimizers), fewer_is_fine=not options.is_resume)
        for number, optimizer in enumerate(optimizers):
            fit.check_kind(f"Optimizer {number}", kinds[number], optimizer.optimizer)
        records = saved.state.get("optimizer_records") or [None] * len(kinds)
        loads = [
            self._plan_one(number, optimizers[number], state, records[number], saved.resharder)
            for number, state in enumerate(self._read(saved, optimizers))
        ]
        restore = _restore(loads)
        overridden = [] if options.uses_scripts_hyperparameters else restore.warnings
        warnings = [*overridden, *fit.lacking([optimizer.optimizer for optimizer in lacking])]
        # A registered object may hold anything, a scheduler too.
        holds_no_scheduler = not prepared.schedulers and not self.has_registered
        has_had_one = any("initial_lr" in group for load in loads for group in _groups_in(load.state["outer"]))
        if options.is_resume and options.parts is None and holds_no_scheduler and has_had_one:
            warnings.append(
                "The optimizer has a scheduler that no checkpoint holds, so its schedule starts again. Pass it to "
                "prepare()."
            )
        return replace(restore, warnings=warnings)

    def plan_for(
        self, optimizers: Sequence[PreparedOptimizer], states: Sequence[Any], resharder: Resharder | None
    ) -> Restore:
        """Plan to load what each optimizer's `state_dict` gave."""
        wholes = [{"outer": state, "inner": {}} for state in states]
        return _restore([self._plan_one(n, optimizers[n], whole, None, resharder) for n, whole in enumerate(wholes)])

    def add_own_states(self, states: list[dict[str, Any]], capture: Capture) -> None:
        """Add those that are not the main rank's. Every rank calls this."""
        if not states or self.engine.topology.world.size == 1 or self.engine.strategy.has_shards:
            return
        digests = list(map(optimizer_state.digest, states))
        mains = capture.of_main_rank("optimizers", digests)
        if own := {number: state for number, state in enumerate(states) if [digests[number]] != mains[number:][:1]}:
            capture.snapshot.own[_OWN_PART] = codec.encode(own, "An optimizer")
        for number, optimizer in enumerate(self.engine.prepared.optimizers):
            if capture.writes and zero_redundancy.is_one(optimizer.optimizer):
                self._add_consolidated(optimizer, states, number, capture)

    @staticmethod
    def _add_consolidated(optimizer: PreparedOptimizer, states: list[Any], number: int, capture: Capture) -> None:
        """What the script has gathered stands in for the other ranks, should they not take part in the save."""
        gathered = zero_redundancy.consolidated_state(optimizer.optimizer)
        outer = states[number]["outer"]
        states[number] = {"outer": outer | {"state": gathered | outer["state"]}, "inner": {}}
        if outer["state"] and not gathered:
            capture.snapshot.why_not_alone = (
                "Each process holds a part of the ZeroRedundancyOptimizer. Call it on all of them, or call "
                "consolidate_state_dict() on all of them first."
            )

    def _read(self, saved: SavedCheckpoint, optimizers: list[PreparedOptimizer]) -> list[dict[str, Any]]:
        """This rank's state for each optimizer."""
        reader = saved.reader
        copies = saved.resharder is None
        has_inner = optimizers and reader.has(_INNER_PART)
        inner = reader.part(_INNER_PART, copy=copies) if has_inner else {}
        files = saved.info["parts"].get(_OWN_PART, []) if optimizers else []
        if not saved.is_resized:
            files = files[self.engine.topology.world.rank :][:1]
        elif local_rounds.PART in saved.info["parts"]:
            files = []  # Under LocalSGD no two are alike. All go on from the main rank's, which that component says.
        parts = [reader.part(_OWN_PART, file) for file in dict.fromkeys(files) if file]
        states = []
        for number, optimizer in enumerate(optimizers):
            others = [part[number] for part in parts if number in part]
            if others and not saved.is_resized:
                states.append(others[0])
                continue
            main = {"outer": reader.part(_part(number), copy=copies), "inner": inner.get(number, {})}
            if others:
                is_zero = zero_redundancy.is_one(optimizer.optimizer)
                main = _merged(number, [main, *others], len(files), is_zero, saved.state["optimizer_records"][number])
            states.append(main)
        return states

    def _plan_one(
        self,
        number: int,
        optimizer: PreparedOptimizer,
        state: dict[str, Any],
        record: Record | None,
        resharder: Resharder | None,
    ) -> "_Load":
        load = _Load(number, optimizer, state, record)
        parameters = parameters_of(optimizer)
        outer = state["outer"]
        if record:
            named = self.engine.prepared.named_parameters()
            load.added_groups = optimizer_record.added_groups(number, optimizer, record, named)
            parameters += [parameter for group in load.added_groups for parameter in group]
            if places := optimizer_record.saved_places(parameters, record, named):
                outer = _reordered(number, state, places, [len(names) for names in record["names"]])
        elif optimizer_state.is_standard(outer):
            fit.check_optimizer(number, optimizer, outer)
        load.state = state | {"outer": outer}
        if resharder:
            load.state = resharder.optimizer_state(load.state, parameters)
        if optimizer_state.is_standard(outer, len(parameters)):
            fit.check_moments(number, optimizer.optimizer, parameters, load.state["outer"])
        return load


@dataclass
class _Load:
    """One optimizer's plan."""

    number: int
    optimizer: PreparedOptimizer
    state: dict[str, Any]
    """As `whole_state` gives it."""
    record: Record | None
    added_groups: list[list[Any]] = field(default_factory=list)

    def apply(self) -> list[str]:
        """Returns what did not come out as it was saved."""
        optimizer = self.optimizer.optimizer
        origin = self.optimizer._origin
        for parameters in self.added_groups:
            origin.restored_groups.append(len(optimizer.param_groups))
            optimizer.add_param_group({**self._saved_options(len(optimizer.param_groups)), "params": parameters})
        found = _load_whole_state(optimizer, self.state, self._keeps_dtypes())
        if self.record:
            hidden_state.restore(optimizer, origin.numbers, self.record["hidden"])
            origin.loaded_options = self.record["options"]
            origin.handed_out = self.record["handed_out"]
        return loading.report(f"Optimizer {self.number}", found)

    def back_up(self) -> Undo:
        """Copy what `apply` changes."""
        optimizer = self.optimizer.optimizer
        state = copy.deepcopy(whole_state(self.optimizer))
        groups = len(optimizer.param_groups)
        origin = copy.deepcopy(self.optimizer._origin)
        hidden = hidden_state.capture(optimizer, origin.numbers)

        def undo() -> None:
            del optimizer.param_groups[groups:]
            _load_whole_state(optimizer, state, keeps_dtypes=True)
            hidden_state.restore(optimizer, origin.numbers, hidden)
            self.optimizer._origin = origin

        return undo

    def _saved_options(self, place: int) -> dict[str, Any]:
        groups = _groups_in(self.state["outer"])
        return {key: value for key, value in groups[place].items() if key != "param_names"} if groups[place:] else {}

    def _keeps_dtypes(self) -> bool:
        """If the parameters' dtypes have changed, their state must follow them, as torch has it."""
        if self.record:
            return sorted(self.record["dtypes"]) == sorted(str(one.dtype) for one in parameters_of(self.optimizer))
        return not type(self.optimizer.optimizer).__module__.startswith("torch.")


def _restore(loads: list[_Load]) -> Restore:
    findings: list[str] = []
    warnings = []
    for load in loads:
        groups = _groups_in(load.state["outer"])
        warnings += optimizer_record.changed_options(load.number, load.optimizer, load.record, groups)

    def apply() -> None:
        for load in loads:
            findings.extend(load.apply())

    return Restore(
        apply, warnings, back_up=lambda: loading.in_turn([load.back_up() for load in loads]), findings=findings
    )


def whole_state(prepared: PreparedOptimizer) -> dict[str, Any]:
    """`outer` is the optimizer's state. `inner` has those of the optimizers in it whose tensors that leaves out."""
    optimizer = prepared.optimizer
    if zero_redundancy.is_one(optimizer):
        return {"outer": zero_redundancy.own_state(optimizer), "inner": {}}
    state = {"outer": optimizer.state_dict(), "inner": {}}
    held = hidden_state.inner_optimizers(optimizer)
    covered = set(map(ties.identity, nested.tensors(state))) if held else set()
    for path, inner in held.items():
        inner_state = inner.state_dict()
        if not covered.issuperset(map(ties.identity, nested.tensors(inner_state))):
            state["inner"][path] = inner_state
    return dict(optimizer_state.with_numbered_keys(state, parameters_of(optimizer)))


def has_plain_state(optimizer: Any) -> bool:
    """Whether its `whole_state` is no more than its `state` and its `param_groups`, with the parameters numbered."""
    is_stock = getattr(optimizer.state_dict, "__func__", None) is torch.optim.Optimizer.state_dict
    return is_stock and hidden_state.is_torchs(optimizer) and not torch_private.has_state_dict_hooks(optimizer)


def _load_whole_state(optimizer: Any, state: dict[str, Any], keeps_dtypes: bool) -> list[differences.Mismatch]:
    state = optimizer_state.with_live_keys(state, parameters_of(optimizer))
    if zero_redundancy.is_one(optimizer):
        own = zero_redundancy.own_part(optimizer, state["outer"])
        optimizer.load_state_dict(loading.with_new_containers(own))
        return _mended(own, lambda: zero_redundancy.own_state(optimizer), keeps_dtypes)
    optimizer.load_state_dict(loading.with_new_containers(state["outer"]))
    found = []
    for path, inner in hidden_state.inner_optimizers(optimizer).items():
        if path in state["inner"]:
            groups = inner.param_groups
            inner.load_state_dict(loading.with_new_containers(state["inner"][path]))
            if groups is optimizer.param_groups:  # The load has made new ones, which a scheduler would not reach.
                inner.param_groups = groups
            found += _mended(state["inner"][path], inner.state_dict, keeps_dtypes)
    return found + _mended(state["outer"], optimizer.state_dict, keeps_dtypes)


def _mended(saved: Any, live_state: Any, keeps_dtypes: bool) -> list[differences.Mismatch]:
    """torch's load gives every state its parameter's dtype. Undo that, and return the differences that are left."""
    live = live_state()
    found = list(differences.between(saved, live))
    recast = [difference for difference in found if keeps_dtypes and _is_recast(difference.saved, difference.live)]
    for difference in recast:
        value = difference.saved.to(difference.live.device)
        if dtensor.is_sharded(value):
            # A state dict holds the optimizer's own dict for each parameter.
            reduce(getitem, difference.path[:-1], live)[difference.path[-1]] = value
        else:
            difference.live.data = value
    return list(differences.between(saved, live_state())) if recast else found


def _is_recast(saved: Any, live: Any) -> bool:
    are_tensors = isinstance(saved, torch.Tensor) and isinstance(live, torch.Tensor)
    return are_tensors and saved.shape == live.shape and saved.dtype != live.dtype


def _merged(
    number: int, states: list[dict[str, Any]], processes: int, later_wins: bool, record: Record
) -> dict[str, Any]:
    """This also notes in the `record` what it hands out."""

    def merge(parts: list[Any]) -> Any:
        return optimizer_state.merged(number, parts, processes, later_wins, set(record["handed_out"]))

    paths = dict.fromkeys(path for state in states for path in state["inner"])
    inner = {path: merge([state["inner"][path] for state in states if path in state["inner"]]) for path in paths}
    outer = merge([state["outer"] for state in states])
    record["handed_out"] = optimizer_state.entry_digests([outer, *inner.values()])
    return {"outer": outer, "inner": inner}


def _reordered(number: int, state: dict[str, Any], places: list[int], sizes: list[int]) -> dict[str, Any]:
    outer = state["outer"]
    group_at = [group for group, size in enumerate(sizes) for _ in range(size)]
    stay_in_their_groups = group_at == [group_at[place] for place in places]
    is_plain = optimizer_state.is_standard(outer, len(places)) and len(outer) == 2 and not state["inner"]
    if not (is_plain and stay_in_their_groups):
        raise ResumeError(
            f"Optimizer {number} has the saved parameters in another order. Build it with the same order, and not "
            "from a set."
        )
    return optimizer_state.reordered(outer, places)


def _groups_in(state: Any) -> list[dict[str, Any]]:
    """The saved groups, also where a wrapper keeps them further down."""
    if optimizer_state.is_standard(state):
        return list(state["param_groups"])
    parts = state.values() if isinstance(state, dict) else ()
    return next(filter(None, map(_groups_in, parts)), [])


def _part(number: int) -> str:
    return f"optimizer_{number}" if number else "optimizer"
