"""Find out whether a training script resumes exactly."""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from paceline.cli import arguments, jobs
from paceline.cli.arguments import add, at_least
from paceline.config import environment
from paceline.core.errors import PacelineError
from paceline.verify import compare
from paceline.verify.compare import Trace


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    command = arguments.script_command(options)
    first, *others = options.num_processes
    with tempfile.TemporaryDirectory(prefix="paceline-verify-") as scratch:

        def trial(name: str, what: str, processes: int, last: int, save_at: int | None = None) -> Trace:
            print(f"{what} on {processes} process{'es' * (processes > 1)}", flush=True)
            plan = {"folder": str(Path(scratch, name)), "last": last, "save_at": save_at}
            return _trial(plan, processes, command, ["--cpu"] * options.cpu)

        reference = trial("reference", f"Running up to {options.updates} updates", first, options.updates)
        last = max(reference.updates, default=0)
        if last < 3:
            raise PacelineError(
                f"The script made {last} updates, and at least 3 are needed. They are counted at the steps of an "
                "optimizer that went through accelerator.prepare."
            )
        # Late in a script that ends by itself, so that the save is past its first epoch if it has several.
        save_at = last // 2 if reference.was_stopped else min(last * 3 // 4, last - 2)
        killed = trial(
            "killed", f"Running again, to be killed after update {save_at + 1},", first, save_at + 1, save_at
        )
        finding = compare.compare(reference, killed, range(1, save_at + 2))
        for processes in [first, *others]:
            if finding is None and processes != first:
                other = trial(f"on-{processes}", "Running from the start", processes, last)
                finding = compare.compare(reference, other, range(1, last + 1))
            if finding is None:
                shutil.copytree(Path(scratch, "killed", "project"), Path(scratch, f"resumed-{processes}", "project"))
                resumed = trial(f"resumed-{processes}", "Resuming", processes, last)
                finding = compare.compare(reference, resumed, range(killed.saved_at + 1, last + 1), resumed=True)
    if finding is not None:
        print(f"not exact: {finding}")
        return 1
    if not killed.saves_itself:
        print(
            f"Note: the script called no checkpoint() at update {save_at}, so it was saved where its loop's body ends."
        )
    print(f"exact: data, random generators, learning rate and weights agree in all {last} updates")
    return 0


def _counts(text: str) -> list[int]:
    return list(dict.fromkeys(at_least(1)(part) for part in text.split(",")))


def _trial(plan: dict[str, object], processes: int, command: list[str], flags: list[str]) -> Trace:
    folder = Path(str(plan["folder"]))
    (folder / "project").mkdir(parents=True, exist_ok=True)
    variables = environment.for_children(**{environment.VERIFY: json.dumps(plan)})
    with (
        (folder / "output").open("wb") as output,
        jobs.launched(processes, command, flags, env=variables, stdout=output, stderr=subprocess.STDOUT) as job,
    ):
        code = job.wait()
    trace = compare.read(folder, processes)
    if code and not trace.was_stopped:
        tail = "\n".join((folder / "output").read_text(errors="replace").splitlines()[-30:])
        raise PacelineError(f"The script failed with exit code {code}. Its last output:\n{tail}")
    return trace
