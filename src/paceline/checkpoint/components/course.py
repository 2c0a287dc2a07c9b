"""The component that says where the script's loop stands: its epoch, its journal and its variables."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from paceline.checkpoint import on_the_way
from paceline.checkpoint.components.base import Capture, Component, LoadOptions, Restore, SavedCheckpoint
from paceline.checkpoint.components.position import DataPosition
from paceline.core import rng
from paceline.loop.journal import Journal, Stage, Way
from paceline.loop.replay import Destination
from paceline.loop.resume_point import Resume
from paceline.loop.variables import on_device, placed
from paceline.training.engine import Engine


@dataclass
class LoopCourse(Component):
    """It is captured and planned after `data`, and applied after the generators."""

    engine: Engine
    data: DataPosition
    registered: list[Any]

    def capture(self, capture: Capture) -> None:
        loop = self.engine.loop
        epochs = loop.epochs
        point = self.data.point
        replay = loop.course.replay
        in_turn = point.journal.turn is not None
        ends_epoch = in_turn and point.resume is Resume.NEXT_EPOCH
        loop.note_saved(point, ends_epoch)
        done = epochs.done if epochs.body is not None else epochs.owed
        epoch = capture.snapshot.info["epoch"] = epochs.epoch + ends_epoch
        capture.state["loop"].update(
            epoch=epoch,
            repeated=sorted(point.given_back),
            in_epochs=in_turn,
            between_epochs=ends_epoch or bool(replay and replay.destination.is_between_epochs),
            passes_done={} if ends_epoch else dict(done),
            batches=loop.batches,
        )
        # Where nothing has trained, no pass is known to be the loop's work. Then each that has ended counts as that.
        if loop.work or loop.trains or replay:
            capture.process["journal"] = point.journal.to_dict()
        capture.process["variables"] = replay.destination.variables if replay else loop.variables.state()
        if places := on_device(capture.process["variables"]):
            capture.process["variables_on_device"] = places
        if replay and replay.destination.rngs and not replay.is_through:
            capture.process["generators"] = rng.thaw(replay.destination.rngs)

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        point = saved.state["loop"]
        own = saved.processes.get(self.engine.topology.data.rank) or saved.processes[0]
        device = self.engine.topology.world.device
        variables = placed(own.get("variables", {}), own.get("variables_on_device", {}), device)
        follows = options.seek and not options.restart_epoch and (point["in_epochs"] or options.is_resume)
        journal = Journal.from_dict(own["journal"]) if follows and "journal" in own else None
        if journal is not None and saved.is_resized:
            journal.fit_to_other_ranks()

        def apply() -> None:
            loop = self.engine.loop
            loop.variables.load(variables)
            loop.batches = point.get("batches", 0)
            self._restore_epoch(point, options, has_journal=journal is not None)
            way_back = journal or (self._journal_from_counts(point) if follows else None)
            if way_back is None:
                loop.course.begin()
            else:
                loop.course.follow(way_back, self._destination(point, way_back, variables))
            loop.course.own_counters.updates_at_resume = loop.updates
            loop.course.own_counters.may_repeat_epochs = self._may_repeat_epochs(point, options, journal)

        return Restore(apply)

    def _started(self) -> set[int]:
        return {ordinal for ordinal, state in self.data.plan.states.items() if state.position.started}

    def _restore_epoch(self, point: dict[str, Any], options: LoadOptions, has_journal: bool) -> None:
        epochs = self.engine.loop.epochs
        positions = [self.data.plan.states[ordinal].position for ordinal in self._started()]
        is_in_body = point["in_epochs"] and not point["between_epochs"]
        has_finished = bool(positions) and all(position.finished for position in positions)
        if is_in_body and has_finished and not (options.seek or options.restart_epoch):
            # Without seeking, a loader that was on its last batch restores as the next epoch. So does the counter.
            epochs.restore(point["epoch"] + 1, {})
        else:
            epochs.restore(point["epoch"], {} if has_journal else point["passes_done"])

    def _journal_from_counts(self, point: dict[str, Any]) -> Journal | None:
        """For a checkpoint without a journal. It says only which loaders the epoch's body was in."""
        interrupted = () if point["between_epochs"] else sorted({*self._started(), *point["repeated"]})
        if not (point["in_epochs"] and (interrupted or point["between_epochs"])):
            return None
        return Journal(turn=Way(Stage(loader=next(iter(interrupted), None))))

    def _destination(self, point: dict[str, Any], journal: Journal, variables: dict[str, Any]) -> Destination:
        rngs = rng.freeze(rng.capture(self.engine.topology.world.device))
        restore: list[Callable[[], None]] = [partial(self.engine.loop.variables.load, variables)]
        if journal.has_side_passes:
            restore.append(on_the_way.back_up_buffers(self.engine.prepared))
        back_up = partial(on_the_way.back_up_settings, self.engine.prepared, self.registered)
        loaders = {*self._started(), *point["repeated"]} - journal.doubted
        return Destination(loaders, rngs, restore, point["between_epochs"], variables, back_up)

    def _may_repeat_epochs(self, point: dict[str, Any], options: LoadOptions, journal: Journal | None) -> bool:
        """Whether nothing but the script's own counter keeps it from training the finished epochs again."""
        if not options.is_resume or self.registered or point["in_epochs"]:  # A registered object may count them.
            return False
        is_led = journal is not None and any(stage.loader is not None for stage in journal.opening.stages)
        is_past_first_epoch = any(state.position.epoch for state in self.data.plan.states.values())
        return is_past_first_epoch and not is_led
