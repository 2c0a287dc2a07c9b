"""What a job does around the writing of its checkpoints: it keeps other jobs out, and rotates the old ones.

A project is claimed from the first numbered save until `end_training()`, and another location for one save. Some file
systems do not carry claims between machines, so a save also looks at who has made the one before.
"""

import functools
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass

from paceline.core import threads
from paceline.core.errors import CheckpointError
from paceline.distributed import objects
from paceline.distributed.process import Runtime
from paceline.storage import catalog
from paceline.storage.base import JobClaim, Status, taken
from paceline.storage.choose import storage_for
from paceline.storage.rotation import Keeping, Rotation
from paceline.storage.writer import Custodian, Snapshot

_GRACE_SECONDS = 0.5


@dataclass(frozen=True)
class Series:
    """The numbered checkpoints of one method. Each series is rotated by itself."""

    name: str
    project: str
    number: int
    keep: int | None
    damaged: Collection[str]
    """These are the first to go."""
    keeping: Keeping | None = None


class Custody:
    """One accelerator's."""

    def __init__(self) -> None:
        self.rotation = Rotation()
        self.is_leaving = threading.Event()
        """A signal has come, so nothing waits for a rotation. The next run finishes it."""
        self.saved: dict[str, int] = {}
        """By project or location: when this job's last save there was made, if it has not loaded since."""
        self._claims: dict[str, JobClaim] = {}
        self._rotating: threading.Thread | None = None
        weakref.finalize(self, _release, self._claims)

    def hold(self, project: str) -> JobClaim:
        """Claim a project, unless this job has."""
        if project not in self._claims:
            self._claims[project] = storage_for(project).claim(project, is_project=True)
        return self._claims[project]

    def hold_on_main_rank(self, world: Runtime, project: str) -> None:
        """Every rank calls this, and gets the main one's refusal."""
        on_main_rank(world, project, lambda: self.hold(project))

    def release(self) -> None:
        """Let other jobs save."""
        _release(self._claims)
        self.saved.clear()

    def rotate(self, series: Series, newest: str) -> None:
        """Remove what the series no longer keeps."""
        self.rotation.forget(newest)
        self.unless_leaving(lambda: self.rotation.run(series.project, newest, series.name, series.keep, series.damaged))

    def unless_leaving(self, rotate: Callable[[], None]) -> None:
        """Run a rotation, which may be cut short at any point, and wait for it unless a signal comes."""
        if self._rotating is not None and self._rotating.is_alive():
            return
        errors: list[Exception] = []

        def work() -> None:
            try:
                rotate()
            except Exception as error:
                errors.append(error)

        thread = self._rotating = threads.start(work, "paceline-rotation", daemon=True)
        deadline = time.monotonic() + _GRACE_SECONDS
        while thread and thread.is_alive() and not (self.is_leaving.is_set() and time.monotonic() > deadline):
            thread.join(0.05)
        if errors:
            raise errors[0]


def on_main_rank(world: Runtime, project: str, action: Callable[[], object]) -> None:
    """Every rank calls this, and gets the main one's error."""
    fault = None
    try:
        if world.rank == 0:
            action()
    except (CheckpointError, OSError) as error:
        fault = f"Nothing can be saved under {project}. {error}"
    if fault := objects.share(world, fault):
        raise CheckpointError(fault)


def _release(claims: dict[str, JobClaim]) -> None:
    while claims:
        claims.popitem()[1].release()


@functools.cache
def _job_of(process: int) -> str:
    return uuid.uuid4().hex


@dataclass
class SaveCustodian(Custodian):
    """Of one save."""

    custody: Custody
    location: str
    series: Series | None
    is_main: bool
    prepare: Callable[[Snapshot], None] | None = None
    """Gets the snapshot once the place is this job's."""
    _claim: JobClaim | None = None
    _created: int = 0

    def before_writing(self, snapshot: Snapshot) -> None:
        if self.series:
            self._claim = self.custody.hold(self.series.project)
        else:
            self._claim = storage_for(self.location).claim(self.location, is_project=False)
        if self.is_main:
            self._refuse_if_another_has_saved()
        self._created = snapshot.info["created"]
        snapshot.info["job"] = _job_of(os.getpid())
        if self.series and self.series.keeping:
            snapshot.info["keeping"] = self.series.keeping.stored()
        if self.prepare:
            self.prepare(snapshot)

    def before_commit(self) -> None:
        assert self._claim is not None
        self._claim.confirm()

    def after_commit(self) -> None:
        self.custody.saved[self._place] = self._created
        if self.series:
            self.custody.rotate(self.series, self.location)

    def at_the_end(self) -> None:
        if self._claim is not None and not self.series:
            self._claim.release()
            storage_for(self.location).begin(self.location, "").abort()  # The claim may have made a folder.

    @property
    def _place(self) -> str:
        return self.series.project if self.series else self.location

    def _refuse_if_another_has_saved(self) -> None:
        if self._place not in self.custody.saved:
            return
        before = [catalog.numbered_location(self._place, self.series.number - 1)] if self.series else []
        for location in (*before, self.location):
            info = catalog.info(location) if storage_for(location).status(location) is Status.COMMITTED else {}
            if info.get("job") != _job_of(os.getpid()) and info.get("created", 0) > self.custody.saved[self._place]:
                raise taken(self._place)
