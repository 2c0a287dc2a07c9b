"""The loaders of one accelerator, and which saved state belongs to which."""

import importlib.util
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader

from paceline.config.options import DataLoaderConfiguration
from paceline.core import checks, torch_private
from paceline.core.errors import ConfigurationError, DataWarning, ResumeError, warn
from paceline.core.fingerprint import fingerprint
from paceline.data import prepare as agreement
from paceline.data import resuming
from paceline.data.cursor import Cursor
from paceline.data.loader import PreparedLoader
from paceline.data.skip import SkippedLoader
from paceline.data.spec import LoaderOptions
from paceline.data.state import LoaderState
from paceline.distributed import topology
from paceline.loop.state import Loop


@dataclass(frozen=True, slots=True)
class Saved:
    """One loader's state, with how it is to be restored."""

    state: LoaderState
    seek: bool
    restart: bool
    same_on_all_ranks: bool


@dataclass(frozen=True)
class LoadersRestore:
    """A checked plan to restore an accelerator's loaders. Making it has changed nothing."""

    states: dict[int, LoaderState]
    """The saved state of each loader, by its number."""
    may_refuse: bool
    """`apply` runs a check that needs the user's code, such as the replay of a sampler, and so may still raise."""
    warnings: list[str]
    """For the caller to give as `ResumeWarning`s, once all plans are made."""
    back_up: Callable[[], Callable[[], None]]
    """Call it before `apply`. Its result undoes `apply`, also one that raised halfway."""
    apply: Callable[[], None]
    """Call it after the registered objects are loaded: a sampler may be one of them, or depend on one."""
    apply_again_if_used: Callable[[], None]
    """Restores those loaders again that have been through an iteration since."""


class Loaders:
    """Holds loaders weakly, by the order in which they were prepared."""

    def __init__(self, step: Loop, ranks: topology.Topology) -> None:
        self._step, self._runtime = step, ranks.data
        self._loaders: weakref.WeakValueDictionary[int, PreparedLoader] = weakref.WeakValueDictionary()
        self._kept: dict[int, PreparedLoader] = {}
        self._count = 0
        self._set_up = 0
        """How many were prepared before the loop began. Later ones may be made anew in each epoch."""
        self._waiting: dict[int, Saved] = {}
        self._saved_counts = (0, 0)
        self._driver_is_designated = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loaders": None, "_kept": dict(self._loaders)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _loaders=weakref.WeakValueDictionary(state["_kept"]))

    def prepare(
        self,
        loader: DataLoader[Any],
        options: LoaderOptions,
        places_batches: bool,
        rng_types: Sequence[str],
    ) -> PreparedLoader:
        if isinstance(loader, PreparedLoader) and loader._progress.step.is_private:  # It is not divided yet.
            loader = SkippedLoader(loader._original, loader._skip)
        if isinstance(loader, PreparedLoader):
            self._adopt(loader if loader._viewed is None else loader._viewed)
            return loader
        dropped = 0
        if isinstance(loader, SkippedLoader):
            loader, dropped = loader.unskipped, loader.skipped
        config = replace(options.config)  # Checks fields that were assigned later, and keeps later changes out.
        if options.global_batch_size and config.split_batches:
            raise ConfigurationError(
                "global_batch_size already fixes the samples of an update. Leave out split_batches."
            )
        options = replace(
            options, config=config, presharded=options.presharded and self._runtime.size > 1, dropped_batches=dropped
        )
        options = agreement.recognise(torch_private.without_workers(loader), options, self._runtime)
        ordinal = self._next_ordinal()
        seed, longest = agreement.agree(loader, options, self._runtime, ordinal)
        progress = Cursor(self._step, self._runtime, options, ordinal, seed, loader.persistent_workers)
        progress.longest = longest
        if self._runtime.size > 1 or topology.row_of(self._runtime):
            progress.name = str(self._runtime.store("loaders").add(str(self._runtime.rank), 1))
        prepared = _loader_class(loader, config)(loader, progress, places_batches, rng_types)
        progress.pipeline(prepared)
        if options.global_batch_size:
            self._guess_driver(prepared)
        self._register(prepared, ordinal)
        return prepared

    def all(self) -> list[PreparedLoader]:
        return list(self._loaders.values())

    def with_untouched_batch(self) -> list[int]:
        """The loaders whose last batch a resumed run must get again."""
        return [
            ordinal
            for ordinal, loader in self._loaders.items()
            if resuming.has_untouched_batch(loader._progress, loader)
        ]

    def state(self) -> dict[str, Any]:
        states = {ordinal: saved.state for ordinal, saved in self._waiting.items()}
        repeated = self.with_untouched_batch()
        for ordinal, loader in self._loaders.items():
            if ordinal < self._set_up or loader._progress.where().started:
                states[ordinal] = resuming.capture(loader._progress, loader, before_batch=ordinal in repeated)
        runs = [loader._progress.run for loader in self._loaders.values()]
        if any(
            record.trained and not any(run and run.record is record for run in runs)
            for record in self._step.live_iterations()
        ):
            warn(
                "The loop runs on a copy of a prepared loader, whose position is not saved. Pass the copy to prepare().",
                DataWarning,
            )
        counts = max(self._set_up, self._saved_counts[0]), max(self._count, self._saved_counts[1])
        return {"counts": counts, "states": {ordinal: state.to_dict() for ordinal, state in states.items()}}

    def plan_restore(self, by_rank: Sequence[dict[str, Any] | None], seek: bool, restart: bool) -> LoadersRestore:
        """`by_rank` has what `state` gave on each data rank of the saving job, as far as it is known."""
        main = by_rank[0]
        assert main is not None
        chosen = {ordinal: self._choose(by_rank, ordinal, seek, restart) for ordinal in main["states"]}
        may_refuse = False
        for ordinal, loader in self._loaders.items():
            if (saved := chosen.get(ordinal)) is not None and not restart:
                may_refuse |= resuming.plan(
                    loader._progress, loader, saved.state, _must_fit(saved), saved.same_on_all_ranks
                )
        warnings = []
        if seek and self._set_up > (count := main["counts"][1]):
            warnings.append(
                f"The checkpoint has {count} loaders and this run has {self._set_up}. The rest start afresh."
            )
        return LoadersRestore(
            states={ordinal: saved.state for ordinal, saved in chosen.items()},
            may_refuse=may_refuse,
            warnings=warnings,
            back_up=self._back_up,
            apply=lambda: self._apply(chosen, main["counts"]),
            apply_again_if_used=lambda: self._apply_again_if_used(chosen),
        )

    def _choose(self, by_rank: Sequence[Any], ordinal: int, seek: bool, restart: bool) -> Saved:
        stored = by_rank[0]["states"][ordinal]
        own = by_rank[self._runtime.rank] if len(by_rank) == self._runtime.size else None
        copies = [part and part["states"].get(ordinal) for part in by_rank] if own is None else []
        alike = None not in copies and len(set(map(_dataset_states, copies))) == 1
        if own is not None and not stored["shape"]["dispatched"]:
            stored = own["states"].get(ordinal, stored)
        return Saved(LoaderState.from_dict(stored), seek, restart, alike)

    def _back_up(self) -> Callable[[], None]:
        registry = self._saved_counts, dict(self._waiting)
        window = self._step.num_steps, self._step.guessed_training_loader
        undo_loaders = [resuming.back_up(loader._progress, loader) for loader in self._loaders.values()]

        def undo() -> None:
            self._saved_counts, self._waiting = registry
            self._step.num_steps, self._step.guessed_training_loader = window
            for undo_loader in undo_loaders:
                undo_loader()

        return undo

    def _apply(self, chosen: dict[int, Saved], counts: tuple[int, int]) -> None:
        self._saved_counts = counts
        self._waiting = {ordinal: saved for ordinal, saved in chosen.items() if ordinal >= self._count}
        present = [(loader, chosen[ordinal]) for ordinal, loader in self._loaders.items() if ordinal in chosen]
        for loader, saved in present:
            if _must_fit(saved):
                resuming.govern_as_saved(loader._progress, loader, saved.state)
        for loader, saved in present:
            _restore(loader, saved)

    def _apply_again_if_used(self, chosen: dict[int, Saved]) -> None:
        for ordinal, loader in self._loaders.items():
            if ordinal in chosen and (run := loader._progress.run) is not None and not run.record.live:
                _restore(loader, chosen[ordinal])

    @contextmanager
    def overriding(self, even_batches: bool | None) -> Iterator[None]:
        configs = [] if even_batches is None else [loader._progress.options.config for loader in self._loaders.values()]
        before = [config.even_batches for config in configs]
        for config in configs:
            config.even_batches = checks.flag("even_batches", even_batches)
        try:
            yield
        finally:
            for config, even in zip(configs, before, strict=True):
                config.even_batches = even

    def clear(self) -> None:
        self._loaders.clear()
        self._kept, self._waiting, self._driver_is_designated = {}, {}, False
        self._count, self._set_up, self._saved_counts = 0, 0, (0, 0)

    def designate_training_loader(self, loaders: Sequence[PreparedLoader]) -> None:
        """These came with an optimizer, so the longest of them is the training loader."""
        if loaders:
            self._expect_driver(max(loaders, key=_length))
            self._driver_is_designated = True

    def _guess_driver(self, loader: PreparedLoader) -> None:
        """Until one drives `accumulate()`, expect the longest loader to. Scripts need its `len` before that."""
        governed = [it for it in self._loaders.values() if it._progress.options.governed]
        if not (self._in_loop() or self._driver_is_designated) and all(
            _length(it) < _length(loader) for it in governed
        ):
            # It may be an evaluation loader, which need not fit. If it does drive accumulate(), that raises this error.
            with suppress(ConfigurationError):
                self._expect_driver(loader)

    def _expect_driver(self, loader: PreparedLoader) -> None:
        loader._progress.govern(loader)
        self._step.guessed_training_loader = weakref.ref(loader._progress)

    def _adopt(self, loader: PreparedLoader) -> None:
        """Take on a copy of a prepared loader, or one that another accelerator prepared."""
        if any(loader is known for known in self._loaders.values()):
            return
        progress = loader._progress
        if progress.step is not self._step and not progress.step.is_orphan:
            warn(
                "A loader that another Accelerator prepared now belongs to this one. Prepare the original for each.",
                DataWarning,
            )
        progress.step, progress.ordinal = self._step, self._next_ordinal()
        self._register(loader, progress.ordinal)

    def _next_ordinal(self) -> int:
        """After a resume, loaders that are made inside the loop go on with the interrupted run's numbers."""
        set_up, count = self._saved_counts
        if self._count < set_up and (self._count in self._waiting or not self._in_loop()):
            return self._count
        return min(self._waiting, default=max(self._count, count))

    def _in_loop(self) -> bool:
        return self._step.work > 0 or self._step.epochs.body is not None

    def _register(self, loader: PreparedLoader, ordinal: int) -> None:
        if ordinal in self._waiting:
            _restore(loader, self._waiting[ordinal])
            del self._waiting[ordinal]
        self._loaders[ordinal] = loader
        self._count = ordinal + 1
        if not self._in_loop() and ordinal == self._set_up:
            self._set_up += 1


def _restore(loader: PreparedLoader, saved: Saved) -> None:
    progress, state = loader._progress, saved.state
    if saved.restart:
        try:
            fits = resuming.check(progress, loader, state, True, saved.same_on_all_ranks)
        except ResumeError:
            fits = False  # This is the case that restart_epoch is for.
        resuming.restart(progress, loader, state, with_origin=fits)
    elif resuming.check(progress, loader, state, saved.seek, saved.same_on_all_ranks):
        resuming.restore(progress, loader, state, saved.seek)
    else:
        position = replace(state.position, epoch=state.position.epoch + state.position.finished)
        resuming.restart(progress, loader, replace(state, position=position), with_origin=False)


def _length(loader: PreparedLoader) -> int:
    return operator.length_hint(loader.dataset, sys.maxsize)


def _must_fit(saved: Saved) -> bool:
    position = saved.state.position
    return not saved.restart and (saved.seek or (position.started and not position.finished))


def _dataset_states(stored: Any) -> int:
    return fingerprint([stored["now"]["dataset"], stored["position"]["marks"], stored["position"]["origin"]["lanes"]])


def _loader_class(loader: DataLoader[Any], config: DataLoaderConfiguration) -> type[PreparedLoader]:
    wanted = config.use_stateful_dataloader or any(
        kind.__module__.startswith("torchdata.") for kind in type(loader).__mro__
    )
    if not wanted or importlib.util.find_spec("torchdata") is None:
        return PreparedLoader
    from paceline.data.stateful import PreparedStatefulLoader

    return PreparedStatefulLoader
