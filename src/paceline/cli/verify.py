"""Find out whether a training script resumes exactly.

The script runs several times, each with `verify.recorder` inside it, and each run is compared with the first:

1. uninterrupted, as the reference, from which `verify.stops` chooses where to stop;
2. again, with a save at each stop;
3. resumed from each of those saves;
4. for each further number of processes: from the start, and then resumed from one of the saves.

A run that has more updates to make than are compared ends by SIGKILL. The first fault ends the check.
"""

import argparse
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from paceline.cli import arguments, jobs
from paceline.cli.arguments import add, at_least
from paceline.config import environment
from paceline.core.errors import PacelineError
from paceline.verify import causes, compare, stops, trace
from paceline.verify.compare import Comparison, Noise
from paceline.verify.plan import BOUND, UPDATES, Plan
from paceline.verify.stops import Kind, Stop
from paceline.verify.trace import Alarm, Trace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `paceline verify`."""
    add(
        parser,
        "num_processes",
        type=_counts,
        default=[1],
        metavar="N[,M...]",
        help="the first is compared with the others (default: 1)",
    )
    add(
        parser,
        "updates",
        type=at_least(3),
        metavar="N",
        help=f"how many to compare (default: {UPDATES}, or up to {BOUND} to get past an epoch's end)",
    )
    add(parser, "cpu", action="store_true", help="use no GPU")
    arguments.add_script(parser)


def run(options: argparse.Namespace) -> int:
    """Print the verdict as the last line. The exit code is 1 if a run differs."""
    command = arguments.script_command(options)
    with tempfile.TemporaryDirectory(prefix="paceline-verify-") as scratch:
        trials = _Trials(Path(scratch), command, flags=["--cpu"] if options.cpu else [])
        reference = _run_reference(trials, options.num_processes[0], options.updates)
        if reference.crash is not None:
            print(f"not exact: Paceline refuses to save the script's loop. Cause: {reference.crash}")
            return 1
        check = _Check(trials, reference)
        fault = check.first_fault(options.num_processes[1:])
    for note in dict.fromkeys(check.notes):
        print(note)
    if fault is not None:
        print(f"not exact: {fault}")
        return 1
    print(
        f"exact: data, random generators, learning rate, weights and logged values agree in all "
        f"{reference.last_update} {'updates' if reference.trains else 'batches'}, after a stop "
        + ", ".join(dict.fromkeys(stop.kind.value for stop in check.passed))
    )
    return 0


@dataclass(frozen=True, slots=True)
class _Trials:
    """The runs of one script. Each has a folder in `scratch`, for its project, its output and what it records."""

    scratch: Path
    command: list[str]
    flags: list[str]

    def new_folder(self) -> str:
        """One for a run."""
        return tempfile.mkdtemp(dir=self.scratch)

    def run(self, plan: Plan, description: str, processes: int) -> Trace:
        """Run the script until it ends, or the plan has it killed."""
        print(f"{description} on {processes} {'process' if processes == 1 else 'processes'}", flush=True)
        folder = Path(plan.folder)
        (folder / "project").mkdir(exist_ok=True)
        variables = environment.for_children(**{environment.VERIFY: plan.to_json()})
        with (
            (folder / "output").open("wb") as output,
            jobs.launched(
                processes, self.command, self.flags, env=variables, stdout=output, stderr=subprocess.STDOUT
            ) as job,
        ):
            code = job.wait()
        recorded = trace.read(folder, processes)
        if not code or recorded.was_stopped:
            recorded.crash = None
        elif recorded.crash is None:
            recorded.crash = Alarm(f"exit code {code}", "".join(_output(plan)[-1:]) or "no output")
        recorded.exit_code = code
        return recorded


def _run_reference(trials: _Trials, processes: int, updates: int | None) -> Trace:
    """It has a `crash` only if Paceline has refused the shape of its loop."""
    plan = Plan(trials.new_folder(), updates or UPDATES, extends=updates is None)
    extent = f"up to {updates} updates" if updates else f"{UPDATES} updates, or up to {BOUND} to pass an epoch's end,"
    reference = trials.run(plan, f"Running {extent}", processes)
    if reference.crash is not None and not reference.crash.origin.startswith("paceline.loop."):
        raise _failure(plan, reference)
    if reference.crash is None and reference.last_update < 3:
        raise PacelineError(
            f"The script made {reference.last_update} updates, and at least 3 are needed. They are counted at the "
            "steps of an optimizer that went through accelerator.prepare or, without one, at each batch's "
            "checkpoint()."
        )
    return reference


@dataclass
class _Check:
    """The runs that are compared with a reference. Each method returns the text of a fault, or None."""

    trials: _Trials
    reference: Trace
    notes: list[str] = field(default_factory=list)
    passed: list[Stop] = field(default_factory=list)
    _noise: Noise = field(default_factory=Noise)

    def first_fault(self, other_counts: list[int]) -> str | None:
        """Make the runs, on the reference's number of processes and then on the others."""
        reference = self.reference
        choice = stops.choose(reference)
        self.notes += choice.gaps
        if not choice.stops:
            raise PacelineError("The script has no place to save at. Call checkpoint() at the end of its loop's body.")
        plan = Plan(self.trials.new_folder(), reference.last_update, saves=[stop.moment.key for stop in choice.stops])
        saving = self.trials.run(plan, "Running again, with a save at each stop,", reference.processes)
        self._noise = compare.noise(reference, saving)
        if fault := self._of_fresh_run(saving) or self._of_stops(choice.stops, plan, saving):
            return fault
        if self._noise.logs:
            names = ", ".join(sorted(self._noise.logs))
            self.notes.append(f"Not compared: the logged {names}, which two fresh runs disagree on too.")
        return next(filter(None, (self._on_other_count(processes, plan) for processes in other_counts)), None)

    def _of_fresh_run(self, fresh: Trace) -> str | None:
        comparison = Comparison(self.reference, fresh, self._noise)
        difference = comparison.first_difference()
        return None if difference is None else causes.explained(comparison, difference, None, [])

    def _of_stops(self, chosen: list[Stop], plan: Plan, saving: Trace) -> str | None:
        excused = []
        for stop in chosen:
            key = stop.moment.key
            refusal = next((alarm for alarm in saving.refusals if alarm.save == key), None)
            if refusal is None and key not in saving.saved:
                self.notes.append(f"Not reached: the stop {stop}. The script did not come there in its second run.")
                continue
            warnings = self._warnings_of_save(stop, saving)
            if refusal is not None:
                fault: str | None = f"Paceline refuses a save {stop}. Cause: {refusal}"
            else:
                fault = self._of_resume(stop, plan, self.reference.processes, warnings)
            if fault is None:
                self.passed.append(stop)
            elif stop.is_hypothetical or (warnings and not stop.moment.is_own):
                excused.append(fault)
                self.notes.append(f"Note: the script was not seen to save {stop.kind.value}. If it did: {fault}")
            else:
                return fault
        if not (self.passed or excused):
            raise PacelineError("The script saves at other updates in each run. Call checkpoint() after every batch.")
        return None if self.passed else excused[0]

    def _of_resume(self, stop: Stop, saving: Plan, processes: int, of_save: list[Alarm]) -> str | None:
        plan = Plan(self.trials.new_folder(), self.reference.last_update)
        shutil.copytree(saving.project_of(stop.moment.key), Path(plan.folder, "project"))
        resumed = self.trials.run(plan, f"Resuming from a save {stop}", processes)
        shutil.rmtree(Path(plan.folder, "project"))
        comparison = Comparison(self.reference, resumed, self._noise, stop.moment)
        of_resume = [alarm for alarm in self._new(resumed.warnings) if alarm.kind == "ResumeWarning"]
        if difference := comparison.first_difference():
            return causes.explained(comparison, difference, stop, of_save + of_resume)
        # Repeated epochs show only where the script ends.
        if of_resume and self.reference.was_stopped and not comparison.is_resized:
            return (
                f"Paceline warns after a resume from a save {stop}, of something that may show only after the "
                f"{self.reference.last_update} updates that were compared. Cause: {of_resume[0]}"
            )
        self.notes += [f"Note: no difference came of this {alarm}" for alarm in of_save + of_resume]
        if names := comparison.unrepeated_logs():
            self.notes.append(
                f"Note: the script logs {', '.join(names)} after its save in the same loop body, which a resume does "
                "not run again. Log before the save."
            )
        return None

    def _on_other_count(self, processes: int, saving: Plan) -> str | None:
        plan = Plan(self.trials.new_folder(), self.reference.last_update)
        fresh = self.trials.run(plan, "Running from the start", processes)
        if fresh.crash is not None:
            raise _failure(plan, fresh)
        # The gradients of an open window fit only the ranks that computed them.
        stop = next((stop for stop in self.passed if stop.kind is not Kind.IN_WINDOW), None)
        if stop is None:
            self.notes.append(f"Not reached: a resume on {processes} processes. It needs a save between two windows.")
        fault = self._of_fresh_run(fresh)
        return fault if fault or stop is None else self._of_resume(stop, saving, processes, [])

    def _warnings_of_save(self, stop: Stop, saving: Trace) -> list[Alarm]:
        warnings = [alarm for alarm in saving.warnings if alarm.save == stop.moment.key]
        # The reference has those that are about the script's own saves.
        return warnings if stop.moment.is_own else self._new(warnings)

    def _new(self, alarms: list[Alarm]) -> list[Alarm]:
        known = {alarm.text for alarm in self.reference.warnings}
        return [alarm for alarm in alarms if alarm.text not in known]


def _failure(plan: Plan, failed: Trace) -> PacelineError:
    tail = "\n".join(_output(plan)[-30:])
    return PacelineError(f"The script failed with exit code {failed.exit_code}. Its last output:\n{tail}")


def _output(plan: Plan) -> list[str]:
    return Path(plan.folder, "output").read_text(errors="replace").splitlines()


def _counts(text: str) -> list[int]:
    return list(dict.fromkeys(at_least(1)(part) for part in text.split(",")))
