"""Everything of one accelerator that checkpoints hold, and the order in which it is saved and restored."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paceline.checkpoint.components.base import Component, LoadOptions
from paceline.checkpoint.components.course import LoopCourse
from paceline.checkpoint.components.departures import SchedulersRates, ScriptsHyperparameters, SkippedBatches
from paceline.checkpoint.components.local_rounds import LocalRounds
from paceline.checkpoint.components.models import Hooks, Models
from paceline.checkpoint.components.objects import Carried, Registered, Schedulers
from paceline.checkpoint.components.optimizers import Optimizers
from paceline.checkpoint.components.position import Accumulation, DataPosition, RandomGenerators
from paceline.checkpoint.components.records import EqualReplicas, RunSettings, TrackerRuns
from paceline.core import pickling
from paceline.data.registry import Loaders
from paceline.tracking.session import Trackers
from paceline.training.engine import Engine
from paceline.training.local_rounds import Round


class Components(NamedTuple):
    """The same components, in the order of each use."""

    to_capture: list[Component]
    to_plan: list[Component]
    to_apply: list[Component]


@pickling.pickled(
    "engine",
    "loaders",
    "trackers",
    "registered",
    "save_hooks",
    "load_hooks",
    "created",
    "unclaimed",
    carried=(),
    _rounds=None,
)
@dataclass
class RunState:
    """The objects that an accelerator has prepared or been given."""

    engine: Engine
    loaders: Loaders
    trackers: Trackers
    registered: list[Any] = field(default_factory=list)
    save_hooks: Hooks = field(default_factory=OrderedDict)  # A hook's handle refers to it weakly, as no dict allows.
    load_hooks: Hooks = field(default_factory=OrderedDict)
    created: int = 0
    """The time of the last checkpoint that was saved or loaded. The next one is later, whatever the clock says."""
    unclaimed: dict[str, int] = field(default_factory=dict)
    """How many models, optimizers and schedulers the loaded checkpoint had."""
    carried: tuple[Any, ...] = ()
    """What `prepare` was given that has a state, and is of no kind that it knows."""
    _rounds: dict[int, Round] | None = None

    @property
    def local_rounds(self) -> dict[int, Round]:
        """For each model that `LocalSGD` has trained, by its place among the prepared ones."""
        if self._rounds is None:
            self._rounds = {}
        return self._rounds

    def finish_cut_off_rounds(self) -> None:
        """Make the averages that the saving run still had ahead of it in its epoch. Every rank calls this."""
        engine = self.engine
        for number, current in self.local_rounds.items():
            if current.is_cut_off:
                current.finish(engine.prepared.models[number], engine.loop, engine.topology.loss)

    def carry(self, holder: Any) -> Any:
        """Add to `carried`, and return the object."""
        if all(holder is not other for other in self.carried):
            self.carried += (holder,)
        return holder

    def unregistered(self) -> list[Any]:
        """Those of `carried` that the script has not also registered."""
        return [holder for holder in self.carried if all(holder is not other for other in self.registered)]

    def components(self, options: LoadOptions | None = None) -> Components:
        """New components, for one save or for one load with these options. A new kind of state is added here."""
        engine = self.engine
        has_registered = bool(self.registered or self.carried)
        models = Models(engine, self.save_hooks, self.load_hooks)
        optimizers = Optimizers(engine, has_registered)
        schedulers = Schedulers(engine, self.registered)
        registered = Registered(engine, self.registered)
        carried = Carried(engine, self.unregistered())
        own_objects: list[Component] = [registered, carried]
        data = DataPosition(engine.loop, self.loaders, has_registered)
        accumulation = Accumulation(engine)
        generators = RandomGenerators(engine)
        course = LoopCourse(engine, data, [*self.registered, *self.carried])
        rounds = LocalRounds(engine, self.local_rounds, data)
        are_apart = any(current.is_apart(engine.loop) for current in self.local_rounds.values())
        records: list[Component] = [RunSettings(engine), TrackerRuns(engine, self.trackers)]

        objects: list[Component] = [models, optimizers, schedulers, *own_objects]
        # Loaders can still refuse as they are applied, so they go first, when there is nothing else to undo. But a
        # sampler may be a registered object, or read one, and a registered object may read the models.
        objects_and_data = [*objects, data] if has_registered else [data, *objects]
        whole = Components(
            # Save hooks run with the models. They may draw random numbers, or change what is registered.
            to_capture=[
                *([] if are_apart else [EqualReplicas(engine)]),
                optimizers,
                models,
                data,
                rounds,
                generators,
                accumulation,
                *own_objects,
                course,
                schedulers,
                *records,
            ],
            # Load hooks run with the models, and what they do cannot be undone. So all other checks come first.
            to_plan=[
                accumulation,
                *own_objects,
                optimizers,
                schedulers,
                data,
                generators,
                course,
                *records,
                rounds,
                models,
            ],
            # Any `load_state_dict` may draw random numbers.
            to_apply=[*objects_and_data, accumulation, rounds, generators, course, *records],
        )
        if options is None:
            return whole
        by_part: dict[str, list[Component]] = {
            "models": [models, rounds],
            "optimizers": [optimizers],
            "schedulers": [schedulers],
            "registered": own_objects,
            "loaders": [data, accumulation, course, *records],
            "generators": [generators],
        }
        chosen = {id(one) for part, members in by_part.items() if options.restores(part) for one in members}
        to_plan, to_apply = ([one for one in order if id(one) in chosen] for order in whole[1:])
        departures = self._departures(options, data)
        return Components(whole.to_capture, [*to_plan, *departures], [*to_apply, *departures])

    def _departures(self, options: LoadOptions, data: DataPosition) -> list[Component]:
        departures: list[Component] = [SkippedBatches(self.engine, data)] if options.skip_batches else []
        if options.restores("optimizers") != options.restores("schedulers"):
            departures.append(SchedulersRates(self.engine))
        if options.uses_scripts_hyperparameters and options.restores("optimizers"):
            departures.append(ScriptsHyperparameters(self.engine, [*self.registered, *self.carried]))
        return departures
