"""The components for schedulers, and for the script's own objects that have a `state_dict`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from paceline.checkpoint import fit, loading
from paceline.checkpoint.components.base import Capture, Component, LoadOptions, Restore, SavedCheckpoint, Undo
from paceline.storage import codec
from paceline.training.engine import Engine
from paceline.training.scheduler import PreparedScheduler


@dataclass
class Schedulers(Component):
    """The prepared schedulers."""

    engine: Engine
    registered: list[Any]

    def capture(self, capture: Capture) -> None:
        if capture.stores_shared_state:
            capture.state["schedulers"] = [scheduler.saved_state() for scheduler in self.engine.prepared.schedulers]

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        prepared = self.engine.prepared
        schedulers, lacking = saved.split(prepared.schedulers, prepared)
        states = saved.state["schedulers"]
        fit.check_count("schedulers", len(states), len(schedulers), fewer_is_fine=not options.is_resume)
        for number, scheduler in enumerate(schedulers):
            fit.check_kind(f"Scheduler {number}", states[number]["kind"], scheduler.scheduler)
            fit.check_scheduler(number, scheduler.state_dict(), states[number]["state"])

        findings: list[str] = []

        def restore(number: int, scheduler: PreparedScheduler) -> None:
            def load(state: Any) -> None:
                findings.extend(loading.load(f"Scheduler {number}", scheduler, state))

            scheduler.load_saved_state(states[number], load)

        def apply() -> None:
            for number, scheduler in enumerate(schedulers):
                restore(number, scheduler)

        def back_up() -> Undo:
            return loading.in_turn([scheduler.back_up() for scheduler in schedulers])

        unregistered = [one.scheduler for one in lacking if not any(one is held for held in self.registered)]
        return Restore(apply, fit.lacking(unregistered), back_up=back_up, findings=findings)


@dataclass
class Registered(Component):
    """What the script passed to `register_for_checkpointing`. Each rank has its own state."""

    engine: Engine
    holders: list[Any]

    def capture(self, capture: Capture) -> None:
        states = {f"{number}.{type(held).__name__}": _state_of(held) for number, held in enumerate(self.holders)}
        capture.snapshot.own["registered"] = codec.encode(states, "A registered object")

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        world = self.engine.topology.world
        by_name = saved.reader.of_rank("registered", world.rank)
        fit.check_registered([name.partition(".")[2] for name in by_name], self.holders)
        return _plan_own_states(self.engine, saved, "registered", self.holders, list(by_name.values()))


@dataclass
class Carried(Component):
    """What `prepare` was given that has a state and is of no kind that it knows. Each rank has its own state.

    These go by their class's name and their order within the class, so a script may gain or lose some.
    """

    engine: Engine
    holders: list[Any]

    def capture(self, capture: Capture) -> None:
        if self.holders:
            states = {name: _state_of(holder) for name, holder in by_class(self.holders).items()}
            capture.snapshot.own["carried"] = codec.encode(states, "An object that was passed to prepare()")

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        holders = by_class(self.holders)
        is_needed = "carried" in saved.info["parts"] and (holders or options.is_resume)
        states = saved.reader.of_rank("carried", self.engine.topology.world.rank) if is_needed else {}
        names = [name for name in holders if name in states]
        restore = _plan_own_states(
            self.engine, saved, "carried", [holders[name] for name in names], [states[name] for name in names]
        )
        warnings = [*restore.warnings, *fit.lacking([holders[name] for name in holders if name not in states])]
        if options.is_resume and (unused := [name.partition(".")[2] for name in states if name not in holders]):
            warnings.append(
                f"The checkpoint has the state of {', '.join(unused)}, which nothing in this run takes. Pass it to "
                "prepare() before loading."
            )
        return replace(restore, warnings=warnings)


def by_class(holders: Iterable[Any]) -> dict[str, Any]:
    """Each under the name that a checkpoint has for it: its number within its class, and that class's name."""
    counts: Counter[str] = Counter()
    named = {}
    for holder in holders:
        kind = type(holder).__name__
        named[f"{counts[kind]}.{kind}"] = holder
        counts[kind] += 1
    return named


def _state_of(holder: Any) -> Any:
    loading.check_loadable(type(holder).__name__, holder)
    return holder.state_dict()


def _plan_own_states(
    engine: Engine, saved: SavedCheckpoint, part: str, holders: list[Any], states: list[Any]
) -> Restore:
    if saved.resharder:
        pairs = zip(states, holders, strict=True)
        states = [saved.resharder.like(state, holder.state_dict()) for state, holder in pairs]
    restore = loading.plan([type(holder).__name__ for holder in holders], holders, states)
    files = saved.info["parts"].get(part, ())
    size = engine.topology.world.size
    if holders and len(files) != size and len(set(files)) > 1:
        what = "Registered objects" if part == "registered" else "Objects that were passed to prepare()"
        warning = (
            f"{what} had a different state on each of {len(files)} processes. On {size}, each process gets the state "
            "of the same rank, or else the main process's."
        )
        return replace(restore, warnings=[warning])
    return restore
