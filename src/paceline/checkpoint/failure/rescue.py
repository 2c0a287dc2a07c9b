"""The survivors' save. Each rank does this in the alarm's thread, whatever its training thread is doing.

1. It answers the roll call. If its optimizer has stepped, the loop first gets a moment to finish that update.
2. The survivors wait for the save that was in flight. The first of them takes over the project, and names the place.
3. They write their marks as in any other save. Each absent rank gets its bequest, or else a replica's parts.

Where the job's store has died with the main rank, there is no roll call. A few ranks then take the project in turn,
and each saves alone unless that has been done.
"""

import atexit
import sys
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch.distributed as dist

from paceline.checkpoint import save
from paceline.checkpoint.custody import Custody, SaveCustodian, Series
from paceline.checkpoint.failure import roll_call
from paceline.checkpoint.failure.losses import Losses
from paceline.checkpoint.failure.marks import Contents, Mark, Marks, beside_stuck_work
from paceline.checkpoint.failure.own_state import Bequest, Bequests
from paceline.checkpoint.failure.roll_call import Decision, Presence, RollCall
from paceline.checkpoint.failure.survivors import AmongSurvivors, DraftForAll, Survivors, replicas_of
from paceline.checkpoint.run_state import RunState
from paceline.core.errors import CheckpointError
from paceline.distributed import alarm, objects
from paceline.distributed.process import Runtime, first_to_say
from paceline.launch.error_file import tells_of_lost_peer
from paceline.storage import catalog, codec
from paceline.storage.choose import storage_for
from paceline.storage.coordination import LOOKS_IN_A_SECOND
from paceline.storage.writer import CheckpointWriter

_TO_FINISH_UPDATE = 1
"""Seconds that the loop gets to come to `checkpoint()`, if the mark before can be saved in any case."""
_TO_FINISH_BODY = 0.5
_TO_CLOSE_TOGETHER = 1
_TO_CLAIM = 20

_open: list["Rescue"] = []
"""They outlive their accelerators, because the script may drop one as it handles an error."""


class Owner(Protocol):
    """Whoever makes the run's other saves."""

    project: str
    custody: Custody
    on_each_node: bool

    def least_number(self) -> int:
        """The lowest that no save of this job has had."""

    def wait_for_save(self) -> None:
        """Return once no save is in flight, however that has ended."""

    def is_saved(self, mark: Mark) -> bool:
        """Whether a checkpoint has this mark's point of the run, or a later one.

        Raises `CheckpointError` if the run must rather go back to its last checkpoint.
        """

    def series(self, mark: Mark, number: int) -> Series:
        """That of the mark's checkpoint."""

    def has_signal(self) -> bool:
        """Whether the process has been told to end."""

    def loaders_in(self, process: dict[str, Any]) -> list[Any]:
        """The loaders' states in a part `process`."""


@dataclass
class _Share:
    """What one survivor saves."""

    survivors: Survivors
    mark: Mark
    contents: Contents
    losses: Losses | None
    """None on a rank that writes only its own parts."""


class Rescue:
    """From its making until `close`, a failure of the job saves one of the `marks`."""

    def __init__(self, run: RunState, owner: Owner, own_things: Sequence[str] = ()) -> None:
        """`own_things` are those in a part `process` that always differ among them."""
        self._run = run
        self._owner = owner
        self._own_things = own_things
        self._world = run.engine.topology.world
        for other in [other for other in _open if other._run is run or not other._run.engine.loop.is_in_use]:
            other._withdraw()
        _open.append(self)
        store = _own_store(self._world)
        # The training thread may be holding the shared connection, and a new one would wait long for a dead host.
        self._store = store.clone()
        self._job = first_to_say(store, "name", uuid.uuid4().hex)
        bequests = Bequests(dist.PrefixStore("bequests", store))  # type: ignore[attr-defined]
        self.marks = Marks(run, bequests, owner.loaders_in, always_leaves=bool(own_things))
        self._machine_size = self._count_ranks_here() if owner.on_each_node else 0
        self._closed = threading.Event()
        self._looking: threading.Thread | None = None
        run.engine.loop.before_step.append(self.marks.before_step)
        alarm.add_responder(self._respond)
        atexit.register(self._at_exit)
        if self._world.size > 1 and not alarm.is_listening():
            self._looking = threading.Thread(target=self._look_for_call, name="paceline-roll-call", daemon=True)
            self._looking.start()

    def close(self) -> bool:
        """The training has ended, and its owner is about to stop catching signals.

        Returns False, and stays as it is, if the script's own exception is on its way out. That may yet be caught.
        """
        if isinstance(error := sys.exception(), Exception):
            if not (alarm.has_sounded() or tells_of_lost_peer(error) or self._owner.has_signal()):
                return False
            self.marks.is_stepping = False  # The update will not be finished.
            alarm.sound(ends=False)
        elif self._misses_a_rank():
            alarm.sound(ends=False)
        self._withdraw()
        return True

    def _count_ranks_here(self) -> int:
        machine = self._world.rank - self._world.local_rank
        return objects.exchange(self._world, machine).count(machine)

    def _misses_a_rank(self) -> bool:
        """Whether one has died after the last update. A script may end on one rank only, so this waits briefly."""
        if self.marks.newest is None or self._world.size == 1 or not alarm.is_responder(self._respond):
            return False
        deadline = time.monotonic() + _TO_CLOSE_TOGETHER
        with suppress(dist.DistError):  # The store's host has ended, because it was done.
            closed = self._store.add("closed", 1)
            while closed < self._world.size and time.monotonic() < deadline:
                if alarm.has_sounded(within=max(0.005, self._world.size / LOOKS_IN_A_SECOND)):
                    return True
                closed = self._store.add("closed", 0)
        return False

    def _withdraw(self) -> None:
        with suppress(ValueError):  # It is closed already.
            _open.remove(self)
        self._stop_looking()
        alarm.remove_responder(self._respond)
        atexit.unregister(self._at_exit)
        with suppress(ValueError):  # The loop has been reset.
            self._run.engine.loop.before_step.remove(self.marks.before_step)

    def _stop_looking(self) -> None:
        self._closed.set()
        if self._looking is not None:
            self._looking.join(1)  # A thread that comes back from torch while the interpreter ends aborts the process.

    def _look_for_call(self) -> None:
        """Without a launcher's word, this is how a rank hears of a failure while it waits or computes."""
        with suppress(dist.DistError):  # The store's host has ended, perhaps because it was done.
            while not self._closed.wait(max(0.1, self._world.size / LOOKS_IN_A_SECOND)):
                if self._store.check(["0/here"]):
                    alarm.sound(ends=not alarm.has_raised())
                    return

    def _at_exit(self) -> None:
        """The script may have caught the error that a dead peer caused, and ended before any word came."""
        self._stop_looking()
        if self.marks.newest is None or self._world.size == 1 or not alarm.is_responder(self._respond):
            return
        if alarm.has_sounded(within=0.25 if alarm.is_listening() else 0) or self._owner.has_signal():
            alarm.sound(ends=False)
            alarm.remove_responder(self._respond)

    def _respond(self) -> None:
        self._owner.custody.is_leaving.set()
        with beside_stuck_work(self._world.device):
            try:
                self._save_with_others()
            except dist.DistError:
                self._save_without_store()
            finally:
                self._owner.custody.release()

    def _save_with_others(self) -> None:
        if alarm.has_lost_store():
            raise dist.DistNetworkError
        store = self._store
        bequests = Bequests(dist.PrefixStore("bequests", store))  # type: ignore[attr-defined]
        for attempt in range(2):
            of_attempt = dist.PrefixStore(str(attempt), store)  # type: ignore[attr-defined]
            call = RollCall(of_attempt, self._world.size, alarm.ended_ranks)
            self._let_update_finish()
            with self.marks.lock:
                marks = {mark.serial: (mark, mark.kept.value()) for mark in self.marks.valid()}
                decision = call.answer(self._offer(marks), partial(self._objection, bequests))
                if self._carry_out(decision, marks, bequests, of_attempt):
                    return

    def _save_without_store(self) -> None:
        world = self._world
        if world.rank != 1 and world.local_rank != 0:
            return
        store = dist.HashStore()  # type: ignore[attr-defined]
        self._let_update_finish()
        time.sleep(min(world.rank - 1, 100) / 50 if world.rank else 0)
        with self.marks.lock:
            marks = {mark.serial: (mark, mark.kept.value()) for mark in self.marks.valid()}
            decision = roll_call.decide([self._offer(marks)], world.size, partial(self._objection, Bequests(store)))
            self._carry_out(decision, marks, Bequests(store), store)

    def _let_update_finish(self) -> None:
        seconds = _TO_FINISH_UPDATE if self.marks.has_copy() else roll_call.LONGEST_SECONDS - 5
        self._wait_for_loop(lambda: self.marks.is_stepping, seconds)
        self._wait_for_loop(lambda: bool(self.marks.in_body_of), _TO_FINISH_BODY)

    def _wait_for_loop(self, is_busy: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while is_busy() and not alarm.has_raised() and time.monotonic() < deadline:
            if not threading.main_thread().is_alive():
                return
            time.sleep(0.002)

    def _offer(self, marks: dict[int, tuple[Mark, Contents]]) -> Presence:
        world = self._world
        replicas = replicas_of(world.rank, world.size, [one for mark, _ in marks.values() for one in mark.kept.tensors])
        return Presence(
            world.rank,
            machine=world.rank - world.local_rank,
            replicas=[replicas.start, replicas.stop, replicas.step],
            marks=[[serial, *self.marks.digests(contents)] for serial, (_, contents) in marks.items()],
            least_number=self._owner.least_number(),
            in_body_of=self.marks.in_body_of,
            machine_size=self._machine_size,
        )

    def _objection(self, bequests: Bequests, decision: Decision) -> tuple[str, bool]:
        return Losses.of(self._run, self.marks, bequests, decision).objection()

    def _carry_out(
        self, decision: Decision, marks: dict[int, tuple[Mark, Contents]], bequests: Bequests, store: Any
    ) -> bool:
        """Returns False if another rank has failed meanwhile."""
        if decision.why_not:
            if self.marks.newest is not None and store.add("said", 1) == 1:
                _say_why_not(decision.why_not)
            return True
        world = self._world
        if world.rank in decision.absent:
            self._owner.custody.release()
            return True
        survivors = Survivors(world, decision, store)
        may_write = survivors.rank == 0 or (self._owner.on_each_node and world.rank in decision.writers)
        losses = Losses.of(self._run, self.marks, bequests, decision) if may_write else None
        plan = _Share(survivors, *marks[decision.serial], losses)
        try:
            self._save(plan, may_write)
        except (CheckpointError, OSError) as error:
            if not alarm.ended_ranks() <= set(decision.absent):
                return False
            if survivors.rank == 0:
                _say_why_not(f"the attempt has failed ({error})")
        return True

    def _save(self, plan: _Share, may_write: bool) -> None:
        started = time.monotonic()
        survivors = plan.survivors
        owner = self._owner
        coordinator = AmongSurvivors(survivors) if survivors.size > 1 else None
        number = self._agree_on_number(plan, coordinator, may_write)
        if number is None:
            return
        location = catalog.numbered_location(owner.project, number)
        series = owner.series(plan.mark, number)
        draft = storage_for(location).begin(location, coordinator.token if coordinator else uuid.uuid4().hex)
        bequests = plan.losses.bequests if plan.losses else {}
        writer = CheckpointWriter(
            location,
            DraftForAll(draft, survivors, {rank: _parts_in(bequest) for rank, bequest in bequests.items()}),
            coordinator,
            may_write,
            wait=5,
            deadline=None,
            custodian=SaveCustodian(owner.custody, location, series, is_main=survivors.rank == 0),
        )
        try:
            writer.arrive(needs_every_rank=True)
            capture = self.marks.capture_of(plan.contents, may_write, writer.of_main_rank)
            snapshot = save.finished(self._run, capture, series.name)
        except BaseException as error:
            writer.abandon(error)
            raise
        lost = self._note_failure(plan, snapshot.info) if survivors.rank == 0 else ""
        writer.write(snapshot)
        if survivors.rank == 0:
            self._run.engine.loop.observer.on_saved(plan.mark.progress, time.monotonic() - started, "failure")
            place = f"{'update' if self._run.engine.loop.trains else 'batch'} {plan.mark.progress}"
            print(f"Paceline: saved at {place} after a failure, in {location}. {lost}".rstrip(), file=sys.stderr)

    def _agree_on_number(self, plan: _Share, coordinator: AmongSurvivors | None, may_write: bool) -> int | None:
        """None if the mark is saved already."""
        owner = self._owner
        try:
            owner.wait_for_save()
            if not may_write:
                owner.custody.release()
            if coordinator is not None and coordinator.rank > 0:
                number: int | None = coordinator.read("number")
                return number
            number = None if owner.is_saved(plan.mark) else self._claim_next_number(plan)
        except (CheckpointError, OSError) as error:
            if coordinator is not None:
                coordinator.fail(error)
            raise
        if coordinator is not None:
            coordinator.post("number", number)
        return number

    def _claim_next_number(self, plan: _Share) -> int | None:
        project = self._owner.project
        _retrying(partial(self._owner.custody.hold, project))  # The main rank may be about to die, or to let go.
        number = catalog.next_numbered(project, plan.survivors.decision.least_number)
        newest = catalog.info(catalog.numbered_location(project, number - 1)) if number else {}
        is_of_this_failure = newest.get("failure", {}).get("job") == self._job
        return None if is_of_this_failure and newest["failure"]["mark"] >= plan.mark.serial else number

    def _note_failure(self, plan: _Share, info: dict[str, Any]) -> str:
        """Add to the manifest's `info`. Returns the sentence on what is lost, if anything is."""
        losses = plan.losses
        assert losses is not None
        if 0 in losses.bequests:
            info["trackers"] = losses.bequests[0].trackers
        elif losses.lacks_trackers:
            info["trackers"] = _last_trackers(self._owner.project)
        lost = losses.sentence(plan.contents, self._own_things)
        info["failure"] = {"job": self._job, "mark": plan.mark.serial, "lost": lost, "reseeded": losses.reseeded}
        return lost


def _own_store(world: Runtime) -> Any:
    """All ranks make their rescues in the same order."""
    if world.size == 1:
        return dist.HashStore()  # type: ignore[attr-defined]
    number = world.store("failure").add(f"rescues/{world.rank}", 1)
    return world.store(f"failure/{number}")


def _parts_in(bequest: Bequest) -> dict[str, Any]:
    if bequest.process is None:
        return {}
    return bequest.parts | {"process": codec.encode(bequest.process, "A process's state")}


def _last_trackers(project: str) -> str | None:
    newest = next(catalog.newest_first(project, numbered_only=True), None)
    return catalog.info(newest).get("trackers") if newest else None


def _retrying(action: Callable[[], object]) -> None:
    deadline = time.monotonic() + _TO_CLAIM
    while time.monotonic() < deadline:
        with suppress(CheckpointError):
            action()
            return
        time.sleep(0.02)
    action()


def _say_why_not(cause: str) -> None:
    print(
        f"Paceline: nothing is saved at this failure, because {cause}. A restart uses the last checkpoint.",
        file=sys.stderr,
    )
