"""The loaders of one accelerator, and which saved state belongs to which.

A loader is known by its ordinal: its place in the order in which they were prepared.

1. Those that are prepared before the loop begins are the set-up. A resumed script prepares them again, in that order.
2. One that is prepared inside the loop is saved only while it is in use. After a resume it gets the ordinal that the
   journal has for it or else that of the first state that is still waiting, and with the ordinal its state.
"""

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
from paceline.core import checks, pickling, torch_private
from paceline.core.errors import CheckpointWarning, ConfigurationError, DataWarning, warn
from paceline.core.fingerprint import fingerprint
from paceline.data.claim import Place, can_go_back
from paceline.data.cursor import Cursor
from paceline.data.loader import PreparedLoader, cursor_of, is_torchdatas, unskipped
from paceline.data.loader_options import LoaderOptions
from paceline.data.prepare import agree, recognise
from paceline.data.saved_loader import SavedLoader
from paceline.data.skip import SkippedLoader
from paceline.data.state import LoaderState
from paceline.distributed.topology import Topology
from paceline.loop.state import Loop

Saved = SavedLoader  # Stored pickles have this name.


@dataclass(frozen=True)
class LoadersRestore:
    """A checked plan to restore an accelerator's loaders. Making it has changed nothing."""

    states: dict[int, LoaderState]
    """The saved state of each loader, by its ordinal."""
    may_refuse: bool
    """`apply` runs a check that needs the user's code, such as the replay of a sampler, and so may still raise."""
    warnings: list[str]
    """For the caller to give as `ResumeWarning`s, once all plans are made."""
    back_up: Callable[[], Callable[[], None]]
    """Call it before `apply`. Its result undoes `apply`, also one that raised halfway."""
    apply: Callable[[], None]
    """Call it after the registered objects are loaded: a sampler may be one of them, or depend on one."""


class Loaders:
    """Holds loaders weakly, by their ordinals."""

    _PICKLED = ("_loop", "_topology", "_kept", "_count", "_set_up", "_waiting", "_saved_counts", "_is_designated")

    def __init__(self, loop: Loop, topology: Topology) -> None:
        self._loop = loop
        self._topology = topology
        self._loaders: weakref.WeakValueDictionary[int, PreparedLoader] = weakref.WeakValueDictionary()
        self.clear()

    def clear(self) -> None:
        """Forget all loaders and saved states."""
        self._loaders.clear()
        self._kept: dict[int, PreparedLoader] = {}
        """In a copy: the loaders that came with it, to which nothing else may refer."""
        self._count = 0
        self._set_up = 0
        """How many were prepared before the loop began."""
        self._waiting: dict[int, SavedLoader] = {}
        """The states of loaders that have not been prepared yet."""
        self._saved_counts = (0, 0)
        """`_set_up` and `_count` of the run that saved."""
        self._is_designated = False
        """The script has said which is the training loader."""

    def __getstate__(self) -> dict[str, Any]:
        return pickling.pack(self, self._PICKLED, _kept=dict(self._loaders))

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.unpack(self, state, self._PICKLED)
        self._loaders = weakref.WeakValueDictionary(self._kept)

    def prepare(
        self, loader: DataLoader[Any], options: LoaderOptions, places_batches: bool, rng_types: Sequence[str]
    ) -> PreparedLoader:
        """Make the user's loader one of these, or take on one that is prepared. Every rank must call this."""
        if isinstance(loader, PreparedLoader) and cursor_of(loader).loop.is_private:  # It is not divided yet.
            loader = SkippedLoader(loader._original, loader._skip)
        if isinstance(loader, PreparedLoader):
            self._adopt(unskipped(loader))
            return loader
        if isinstance(loader, SkippedLoader):
            options = replace(options, dropped_batches=loader.skipped)
            loader = loader.unskipped
        cursor = self._new_cursor(loader, options)
        prepared = _loader_class(loader, options.config)(loader, cursor, places_batches, rng_types)
        cursor.note_prepared(prepared)
        if options.global_batch_size:
            self._guess_training_loader(prepared)
        self._register(prepared, cursor.ordinal)
        return prepared

    def all(self) -> list[PreparedLoader]:
        """Those that the script still refers to."""
        return list(self._loaders.values())

    def designate_training_loader(self, loaders: Sequence[PreparedLoader]) -> None:
        """These came with an optimizer, so the longest of them is the training loader."""
        if loaders:
            longest = max(loaders, key=_length)
            cursor_of(longest).make_training_loader(longest, is_guess=True)
            self._is_designated = True

    @contextmanager
    def overriding(self, even_batches: bool | None) -> Iterator[None]:
        """Give all loaders this setting for the block, unless it is None."""
        configs = [] if even_batches is None else [cursor_of(loader).options.config for loader in self.all()]
        before = [config.even_batches for config in configs]
        for config in configs:
            config.even_batches = checks.flag("even_batches", even_batches)
        try:
            yield
        finally:
            for config, even in zip(configs, before, strict=True):
                config.even_batches = even

    # Saving and restoring

    def untouched_batches(self) -> dict[int, Place]:
        """By loader: the batch in hand, where the training loop has done nothing with it."""
        places = {ordinal: cursor_of(loader).untouched_batch(loader) for ordinal, loader in self._loaders.items()}
        return {ordinal: place for ordinal, place in places.items() if place is not None}

    def state(self, given_back: dict[int, Place] | None = None) -> dict[str, Any]:
        """This rank's entry in a checkpoint. `given_back` has the first batch that each loader is to give again."""
        states = {ordinal: saved.state for ordinal, saved in self._waiting.items()}
        for ordinal, loader in self._loaders.items():
            cursor = cursor_of(loader)
            place = (given_back or {}).get(ordinal)
            if place is not None and not can_go_back(place.claim, loader):
                warn(
                    "The loop reads ahead of its training, and the dataset's state_dict has moved on with it, so a "
                    "resume from this save is not exact. Give the loader a worker, or do not read ahead.",
                    CheckpointWarning,
                )
            if ordinal < self._set_up or place is not None or cursor.resumes_at().started or cursor.is_away:
                states[ordinal] = cursor.capture(loader, place)
        self._warn_of_unsaved_copies()
        counts = max(self._set_up, self._saved_counts[0]), max(self._count, self._saved_counts[1])
        return {"counts": counts, "states": {ordinal: state.to_dict() for ordinal, state in states.items()}}

    def plan_restore(self, by_rank: Sequence[dict[str, Any] | None], seek: bool, restart: bool) -> LoadersRestore:
        """`by_rank` has what `state` gave on each data rank of the saving job, as far as it is known."""
        main = by_rank[0]
        assert main is not None
        chosen = {ordinal: self._choose(by_rank, ordinal, seek, restart) for ordinal in main["states"]}
        may_refuse = [saved.check(cursor_of(loader), loader) for loader, saved in self._present(chosen)]
        warnings = []
        if seek and self._set_up > (count := main["counts"][1]):
            warnings.append(
                f"The checkpoint has {count} loaders and this run has {self._set_up}. The rest start afresh."
            )
        return LoadersRestore(
            states={ordinal: saved.state for ordinal, saved in chosen.items()},
            may_refuse=any(may_refuse),
            warnings=warnings,
            back_up=self._back_up,
            apply=lambda: self._apply(chosen, main["counts"]),
        )

    def _warn_of_unsaved_copies(self) -> None:
        claims = [cursor_of(loader).latest for loader in self.all()]
        saved = {claim.iteration for claim in claims if claim}
        if any(
            iteration.trained and not (iteration in saved or iteration.takes_over)
            for iteration in self._loop.live_iterations()
        ):
            warn(
                "The loop runs on a copy of a prepared loader, whose position is not saved. Pass the copy to "
                "prepare().",
                DataWarning,
            )

    def _choose(self, by_rank: Sequence[Any], ordinal: int, seek: bool, restart: bool) -> SavedLoader:
        """This rank's own state on the same number of ranks, and otherwise the main rank's."""
        runtime = self._topology.data
        stored = by_rank[0]["states"][ordinal]
        own = by_rank[runtime.rank] if len(by_rank) == runtime.size else None
        copies = [part and part["states"].get(ordinal) for part in by_rank] if own is None else []
        are_alike = None not in copies and len(set(map(_dataset_states, copies))) == 1
        if own is not None and not stored["shape"]["dispatched"]:
            stored = own["states"].get(ordinal, stored)
        return SavedLoader(LoaderState.from_dict(stored), seek, restart, are_alike)

    def _present(self, chosen: dict[int, SavedLoader]) -> list[tuple[PreparedLoader, SavedLoader]]:
        return [(loader, chosen[ordinal]) for ordinal, loader in self._loaders.items() if ordinal in chosen]

    def _back_up(self) -> Callable[[], None]:
        saved_counts = self._saved_counts
        waiting = self._waiting.copy()
        undo_loaders = [cursor_of(loader).back_up(loader) for loader in self.all()]

        def undo() -> None:
            self._saved_counts = saved_counts
            self._waiting = waiting
            for undo_loader in undo_loaders:
                undo_loader()

        return undo

    def _apply(self, chosen: dict[int, SavedLoader], counts: tuple[int, int]) -> None:
        self._saved_counts = counts
        self._waiting = {ordinal: saved for ordinal, saved in chosen.items() if ordinal >= self._count}
        present = self._present(chosen)
        for loader, saved in present:
            cursor_of(loader).left_out = {}
            saved.restore_role(cursor_of(loader), loader)
        for loader, saved in present:
            saved.restore(cursor_of(loader), loader)

    # Preparing

    def _new_cursor(self, loader: DataLoader[Any], options: LoaderOptions) -> Cursor:
        topology = self._topology
        config = replace(options.config)  # Checks fields that were assigned later, and keeps later changes out.
        if options.global_batch_size and config.split_batches:
            raise ConfigurationError(
                "global_batch_size already fixes the samples of an update. Leave out split_batches."
            )
        options = replace(options, config=config, presharded=options.presharded and topology.data.size > 1)
        options = recognise(torch_private.without_workers(loader), options, topology)
        ordinal = self._next_ordinal()
        seed, longest = agree(loader, options, topology, ordinal)
        name = ""
        if topology.world.size > 1:
            name = str(topology.data.store("loaders").add(str(topology.data.rank), 1))
        return Cursor(self._loop, topology, options, ordinal, seed, loader.persistent_workers, name, longest)

    def _guess_training_loader(self, loader: PreparedLoader) -> None:
        """Until one enters `accumulate()`, expect the longest loader to. Scripts need its `len` before that."""
        if self._is_in_loop() or self._is_designated:
            return
        guessed = [other for other in self.all() if cursor_of(other).options.is_training_loader]
        if all(_length(other) < _length(loader) for other in guessed):
            # It may be an evaluation loader, which need not fit. If it does enter accumulate(), that raises this error.
            with suppress(ConfigurationError):
                cursor_of(loader).make_training_loader(loader, is_guess=True)

    def _adopt(self, loader: PreparedLoader) -> None:
        """Take on a copy of a prepared loader, or one that another accelerator prepared."""
        if any(loader is known for known in self._loaders.values()):
            return
        cursor = cursor_of(loader)
        if cursor.loop is not self._loop and cursor.loop.is_in_use:
            warn(
                "A loader that another Accelerator prepared now belongs to this one. Prepare the original for each.",
                DataWarning,
            )
        cursor.join(self._loop, self._next_ordinal())
        self._register(loader, cursor.ordinal)

    def _next_ordinal(self) -> int:
        replay = self._loop.course.replay
        if replay is not None and (ordinal := replay.next_ordinal()) is not None and ordinal not in self._loaders:
            return ordinal
        set_up, count = self._saved_counts
        if self._count < set_up and (self._count in self._waiting or not self._is_in_loop()):
            return self._count
        return min(self._waiting, default=max(self._count, count))

    def _is_in_loop(self) -> bool:
        return self._loop.work > 0 or self._loop.epochs.body is not None

    def _register(self, loader: PreparedLoader, ordinal: int) -> None:
        if ordinal in self._waiting:
            self._waiting[ordinal].restore(cursor_of(loader), loader)
            del self._waiting[ordinal]
        self._loaders[ordinal] = loader
        self._count = ordinal + 1
        self._loop.course.note_prepared(ordinal)
        if not self._is_in_loop() and ordinal == self._set_up:
            self._set_up += 1


def _length(loader: PreparedLoader) -> int:
    return operator.length_hint(loader.dataset, sys.maxsize)


def has_dataset_state(stored: Any) -> bool:
    """Whether a loader's saved state holds one of its dataset's, which a resize compares among all ranks."""
    position = stored["position"]
    states = [stored["now"]["dataset"], *(mark["state"] for mark in position["marks"]), *position["origin"]["lanes"]]
    return any(state is not None for state in states)


def _dataset_states(stored: Any) -> int:
    return fingerprint([stored["now"]["dataset"], stored["position"]["marks"], stored["position"]["origin"]["lanes"]])


def _loader_class(loader: DataLoader[Any], config: DataLoaderConfiguration) -> type[PreparedLoader]:
    if not (config.use_stateful_dataloader or is_torchdatas(loader)) or importlib.util.find_spec("torchdata") is None:
        return PreparedLoader
    from paceline.data.stateful import PreparedStatefulLoader

    return PreparedStatefulLoader
