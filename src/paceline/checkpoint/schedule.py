"""Taking checkpoints: when asked, at intervals, and on a signal."""

import os
import sys
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from paceline.checkpoint import save as contents
from paceline.checkpoint.preemption import Poll, SignalTrap, Votes
from paceline.checkpoint.save import Run
from paceline.config import environment
from paceline.config.options import ProjectConfiguration, StrPath
from paceline.core import checks
from paceline.core.errors import PREEMPTED, CheckpointError, ConfigurationError, ResumeWarning, warn
from paceline.storage import catalog
from paceline.storage.background import Background
from paceline.storage.coordination import SaveCoordinator
from paceline.storage.local import Store
from paceline.storage.tensor_files import Buffers
from paceline.storage.writer import Save
from paceline.verify.recorder import Probe


class Saver:
    def __init__(self, run: Run, project: ProjectConfiguration) -> None:
        self.run, self.project = run, project
        self.damaged: set[Path] = set()
        """Checkpoints that `resume` passed over. They are the first to be rotated out."""
        self._saved_at: int | None = None
        self._clock = time.monotonic()
        self._buffers = Buffers()
        self._flight: Background | None = None
        self._poll = Poll(run.runtime)
        self._trap: SignalTrap | None = None
        self.probe: Probe | None = None

    def watch(self) -> None:
        """Under `paceline verify`, record the run, and keep its checkpoints in a scratch folder."""
        if plan := environment.text(environment.VERIFY):
            self.probe = self.run.step.observer = Probe(self, plan)

    def output(self, name: str, path: object) -> Path:
        checked = as_path(name, path)
        return Path(self.probe.output_path(str(checked))) if self.probe else checked

    def save_to(self, directory: Path) -> None:
        self.wait()
        self._save(directory, None, None, safe=True, blocking=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Saver, (self.run, self.project), {"_saved_at": self._saved_at}

    def project_dir(self, caller: str) -> Path:
        if self.project.project_dir is None:
            raise ConfigurationError(f"{caller} needs a directory. Pass project_dir to the Accelerator.")
        return self.output("project_dir", self.project.project_dir)

    def save_state(self, output_dir: StrPath | None, safe: bool, blocking: bool) -> Path:
        self.wait()
        if self.project.automatic_checkpoint_naming:
            if output_dir is not None:
                warn(
                    "With automatic_checkpoint_naming=True, save_state saves under project_dir and not to output_dir.",
                    ResumeWarning,
                )
            return self._save_numbered("save_state", self.project.total_limit, safe, blocking)
        if output_dir is None:
            raise ConfigurationError(
                "save_state needs an output_dir, or ProjectConfiguration(project_dir, "
                "automatic_checkpoint_naming=True)."
            )
        directory = self.output("output_dir", output_dir)
        self._save(directory, None, None, safe, blocking)
        return directory

    def checkpoint(self, every: int | timedelta | None, keep: int | None) -> Path | None:
        if not (self.project.project_dir and self._trap):
            self.project_dir("checkpoint()")
        keep = None if keep is None else checks.integer("keep", keep, 1)
        if self.probe:
            self.probe.on_checkpoint()
            return None
        self._trap = self._trap or SignalTrap()
        step, timed = self.run.step, isinstance(every, timedelta)
        if isinstance(every, timedelta):
            if every <= timedelta(0):
                raise ConfigurationError(
                    f"every={every!r} is not valid. Use a positive timedelta or number of updates."
                )
            due = self.run.runtime.rank == 0 and time.monotonic() - self._clock >= every.total_seconds()
        else:
            interval = 1 if every is None else checks.integer("every", every, 1)
            due = every is None or step.updates // interval > (self._saved_at or 0) // interval
        if step.backwards and not (step.has_optimizer or step.turns):
            warn(
                "checkpoint() counts updates, and sees none. Prepare the optimizer, or use accumulate().", ResumeWarning
            )
        current = step.current_iteration()
        if self.run.engine.window_is_open or (current and current.batch_info and current.batch_info.uneven):
            return None
        own = Votes(self._trap.caught, due and timed, self._flight is not None and self._flight.failed)
        agreed = self._poll.turn(own)
        due = (agreed.due if timed else due) and step.updates != self._saved_at
        if not (due or agreed.stop or agreed.failed):
            return None
        stop = self._poll.now(own._replace(stop=self._trap.caught)).stop
        self.wait()
        saved = None
        if (due or stop) and step.updates != self._saved_at:
            saved = self._save_numbered("checkpoint", keep, safe=True, blocking=stop)
            self.note_saved()
        if stop:
            if self.run.runtime.rank == 0:
                print(
                    f"Paceline: saved at update {step.updates} after a signal; exiting with {PREEMPTED}.",
                    file=sys.stderr,
                )
            raise SystemExit(PREEMPTED)
        return saved

    def note_saved(self) -> None:
        self._saved_at, self._clock = self.run.step.updates, time.monotonic()

    def wait(self) -> None:
        if self._flight is not None:
            try:
                self._flight.wait()
            except CheckpointError:
                self._flight = self._saved_at = None
                raise
            self._flight = None

    def close(self) -> None:
        """Wait for the save in flight, free its buffers, and stop catching signals."""
        self.wait()
        self._buffers = Buffers()
        trap, self._trap = self._trap, None
        if trap is not None:
            trap.release()

    def reset(self) -> None:
        self.close()
        self._saved_at = None

    def _save_numbered(self, series: str, keep: int | None, safe: bool, blocking: bool) -> Path:
        number, directory = catalog.next_numbered(self.project_dir("Automatic naming"), self.project.iteration)
        self._save(directory, series, keep, safe, blocking)
        self.project.iteration = number + 1
        return directory

    def _save(self, directory: Path, series: str | None, keep: int | None, safe: bool, blocking: bool) -> None:
        runtime, step = self.run.runtime, self.run.step
        # Each machine may have a directory of its own. Numbers are left out because only writers can list them.
        target = series or (directory.name if self.project.save_on_each_node else directory)
        meeting = SaveCoordinator(runtime, f"{step.updates}.{step.micro_step} {target}") if runtime.size > 1 else None
        directory = directory.absolute()  # The script may change its working directory while the save is in flight.
        sharded = meeting is not None and bool(self.run.engine.sharding.models)
        store, wait = Store(directory), environment.number(environment.SAVE_WAIT, 120 if sharded else 10)
        damaged = set(self.damaged)
        save = Save(
            store,
            store.staging(meeting.token if meeting else uuid.uuid4().hex),
            meeting,
            may_write=runtime.rank == 0 or (self.project.save_on_each_node and runtime.local_rank == 0),
            wait=wait,
            deadline=None if series == "checkpoint" else time.monotonic() + wait,
            after_commit=lambda: catalog.rotate(directory, series, keep, damaged) if series else None,
        )
        try:
            if meeting is not None:
                meeting.arrive()
            if sharded:
                save.insist()
            taken = contents.capture(self.run, save.staging, save.may_write, safe, series)
            if not blocking:
                self._buffers.copy(taken.parts())
                if save.may_write:
                    with suppress(OSError):  # The write fails too, and tells every rank.
                        directory.mkdir(parents=True, exist_ok=True)
        except BaseException as error:
            save.abandon(error)
            raise
        if blocking:
            save.run(taken)
        else:
            self._flight = Background(lambda: save.run(taken))


def as_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ConfigurationError(f"{name}={value!r} is not valid. Use the path of a directory.")
    return Path(value).expanduser()
