"""Train a small language model, kill other runs of it, resume them, and compare the weights."""

import argparse
import hashlib
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from paceline.cli import jobs, report
from paceline.core.errors import ConfigurationError, PacelineError
from paceline.storage import catalog

SCRIPT = Path(__file__).parents[1] / "examples" / "train_language_model.py"
FEWEST_CHARACTERS = 1_000
MOST_BYTES = 256 << 20
KILL_AFTER = 5
"""Checkpoints. The script takes one every 15 updates and has 50 in an epoch, so this is in the second epoch."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `paceline demo`."""
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text (default: Python's documentation topics)")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the last run's report as a page")


def run(options: argparse.Namespace) -> int:
    """Run the demo. The exit code is 1 if the weights differ."""
    if options.html is not None:
        from paceline.history import page

        page.require_matplotlib()
    text = _python_topics() if options.text is None else _read(options.text)
    with tempfile.TemporaryDirectory(prefix="paceline-demo-") as scratch:
        folder = Path(scratch)
        (folder / "text.txt").write_bytes(text.encode())
        _say(f"The training script is {SCRIPT}")
        _say("\n1. An uninterrupted run on 2 processes")
        digests = {"uninterrupted on 2": _train(folder, "uninterrupted", 2)}
        _say("\n2. The same run, killed with SIGKILL in mid-epoch")
        _train_until_killed(folder, "killed")
        for number, processes in enumerate((2, 3), start=3):
            _say(f"\n{number}. The killed run, resumed on {processes} processes")
            shutil.copytree(folder / "killed", folder / f"resumed-{processes}")
            digests[f"killed on 2, resumed on {processes}"] = _train(folder, f"resumed-{processes}", processes)
        _say("\n5. A new run on 3 processes, of which one is killed while the launcher goes on")
        digests["one of 3 killed, healed"] = _train_through_failure(folder, "healed")
        story = report.report(str(folder / "healed"), html=options.html, name="the demo's last run")
    _say("\nSHA-256 of the final weights")
    for name, digest in digests.items():
        _say(f"  {name:<27}{digest}")
    equal = len(set(digests.values())) == 1
    _say("The weights are equal, bit for bit." if equal else "The weights DIFFER.")
    _say(f"\nWhat `paceline report` says of the last run\n\n{story}")
    return 0 if equal else 1


def _python_topics() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


def _read(path: Path) -> str:
    if not path.is_file():
        raise ConfigurationError(f"--text {path} is not a file.")
    if (size := path.stat().st_size) > MOST_BYTES:
        raise ConfigurationError(
            f"{path} has {size:,} bytes, and the demo takes up to {MOST_BYTES:,}. Use a part of it."
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigurationError(f"{path} is not UTF-8 text (at byte {error.start:,}). Save it as UTF-8.") from None
    if "\0" in text:
        raise ConfigurationError(f"{path} holds NUL characters, as UTF-16 and binary files do. Save it as UTF-8 text.")
    if len(text) < FEWEST_CHARACTERS:
        raise ConfigurationError(
            f"{path} has {len(text):,} characters, and the demo needs at least {FEWEST_CHARACTERS:,}."
        )
    return text


def _command(folder: Path, name: str) -> list[str]:
    return [str(SCRIPT), str(folder / "text.txt"), "--project_dir", str(folder / name)]


def _train(folder: Path, name: str, processes: int) -> str:
    """Run the script to its end, and return the digest of its weights."""
    with jobs.launched(processes, _command(folder, name), ["--cpu"]) as job:
        if job.wait():
            raise PacelineError(f"The training script failed with exit code {job.returncode}.")
    return _digest(folder, name)


def _digest(folder: Path, name: str) -> str:
    return hashlib.sha256((folder / name / "model" / "model.safetensors").read_bytes()).hexdigest()


def _train_until_killed(folder: Path, name: str) -> None:
    project = folder / name
    with jobs.launched(2, _command(folder, name), ["--cpu"]) as job:
        _wait_for_moment_to_kill(job, project)
    print(file=sys.stderr)
    info = catalog.info(next(catalog.newest_first(str(project))))
    position = info["loaders"][0]
    _say(
        f"Killed. The last checkpoint is at update {info['updates']}: "
        f"{position['samples']:,} of {position['length']:,} samples into epoch {position['epoch']}."
    )


def _train_through_failure(folder: Path, name: str) -> str:
    """Kill one rank, and time the way to the restarted job's resume. Returns the digest of the final weights."""
    with jobs.launched(3, _command(folder, name), ["--cpu", "--max_restarts=1"], stdout=subprocess.PIPE) as job:
        _wait_for_moment_to_kill(job, folder / name)
        jobs.last_rank(job).kill()
        killed_at = time.monotonic()
        assert job.stdout is not None
        for line in map(bytes.decode, job.stdout):
            if line.startswith("resumed from"):
                line = f"{time.monotonic() - killed_at:.1f} s after the kill, it has {line}"
            _say(line.rstrip())
        if job.wait():
            raise PacelineError(f"The training script failed with exit code {job.returncode}.")
    return _digest(folder, name)


def _wait_for_moment_to_kill(job: subprocess.Popen[bytes], project: Path) -> None:
    while catalog.next_numbered(str(project), 0) < KILL_AFTER and job.poll() is None:
        time.sleep(0.05)
    time.sleep(0.3)  # So the job is some updates past its checkpoint.
    if job.poll() is not None:
        raise PacelineError(f"The training script ended with exit code {job.returncode} before it could be killed.")


def _say(text: str) -> None:
    print(text, flush=True)
