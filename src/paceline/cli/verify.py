"""Find out whether a training script resumes exactly.

The script runs several times, each with `verify.recorder` inside it, and each run is compared with the first:

1. uninterrupted, as the reference;
2. again, with a save part of the way in and a SIGKILL after the next update;
3. resumed from that save;
4. for each further number of processes: from the start, and then resumed from the same save.

The first difference ends the check.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from paceline.cli import arguments, jobs
from paceline.cli.arguments import add, at_least
from paceline.config import environment
from paceline.core.errors import PacelineError
from paceline.verify import compare
from paceline.verify.compare import Trace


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
    add(parser, "updates", type=at_least(3), default=12, metavar="N", help="how many to compare (default: 12)")
    add(parser, "cpu", action="store_true", help="use no GPU")
    arguments.add_script(parser)


def run(options: argparse.Namespace) -> int:
    """Print the verdict. The exit code is 1 if a run differs."""
    command = arguments.script_command(options)
    processes = options.num_processes[0]
    with tempfile.TemporaryDirectory(prefix="paceline-verify-") as scratch:
        trials = _Trials(Path(scratch), command, flags=["--cpu"] if options.cpu else [])
        reference = trials.run("reference", f"Running up to {options.updates} updates", processes, options.updates)
        save_at = _update_to_save_at(reference)
        kill_after = save_at + 1
        killed = trials.run(
            "killed", f"Running again, to be killed after update {kill_after},", processes, kill_after, save_at
        )
        finding = compare.compare(reference, killed, range(1, kill_after + 1))
        for processes in options.num_processes:
            finding = finding or _difference_on(processes, trials, reference, killed.saved_at)
    if finding is not None:
        print(f"not exact: {finding}")
        return 1
    if not killed.saves_itself:
        print(
            f"Note: the script called no checkpoint() at update {save_at}, so it was saved where its loop's body ends."
        )
    print(f"exact: data, random generators, learning rate and weights agree in all {reference.last_update} updates")
    return 0


@dataclass(frozen=True, slots=True)
class _Trials:
    """The runs of one script. Each has a folder in `scratch`, for its project, its output and what it records."""

    scratch: Path
    command: list[str]
    flags: list[str]

    def run(self, name: str, description: str, processes: int, last: int, save_at: int | None = None) -> Trace:
        """Run the script until it ends, or is killed after update `last`."""
        print(f"{description} on {processes} {'process' if processes == 1 else 'processes'}", flush=True)
        folder = self.scratch / name
        (folder / "project").mkdir(parents=True, exist_ok=True)
        plan = json.dumps({"folder": str(folder), "last": last, "save_at": save_at})
        variables = environment.for_children(**{environment.VERIFY: plan})
        with (
            (folder / "output").open("wb") as output,
            jobs.launched(
                processes, self.command, self.flags, env=variables, stdout=output, stderr=subprocess.STDOUT
            ) as job,
        ):
            code = job.wait()
        trace = compare.read(folder, processes)
        if code and not trace.was_stopped:
            tail = "\n".join((folder / "output").read_text(errors="replace").splitlines()[-30:])
            raise PacelineError(f"The script failed with exit code {code}. Its last output:\n{tail}")
        return trace

    def resume(self, killed: str, processes: int, last: int) -> Trace:
        """Run the script on a copy of what the run named `killed` has saved."""
        name = f"resumed-{processes}"
        shutil.copytree(self.scratch / killed / "project", self.scratch / name / "project")
        return self.run(name, "Resuming", processes, last)


def _update_to_save_at(reference: Trace) -> int:
    last = reference.last_update
    if last < 3:
        raise PacelineError(
            f"The script made {last} updates, and at least 3 are needed. They are counted at the steps of an "
            "optimizer that went through accelerator.prepare."
        )
    # Late in a script that ends by itself, so that the save is past its first epoch if it has several.
    return last // 2 if reference.was_stopped else min(last * 3 // 4, last - 2)


def _difference_on(processes: int, trials: _Trials, reference: Trace, saved_at: int) -> str | None:
    """How a resumed run on this many processes differs, or before that a fresh one, if the number is another."""
    last = reference.last_update
    if processes != reference.processes:
        fresh = trials.run(f"on-{processes}", "Running from the start", processes, last)
        if finding := compare.compare(reference, fresh, range(1, last + 1)):
            return finding
    resumed = trials.resume("killed", processes, last)
    return compare.compare(reference, resumed, range(saved_at + 1, last + 1), resumed=True)


def _counts(text: str) -> list[int]:
    return list(dict.fromkeys(at_least(1)(part) for part in text.split(",")))
