"""Kill random ranks at random instants, and report the updates lost, the time to recover and the final digest.

    chaos.py [KILLS_FOR_EACH_SIZE [KILLS_OF_ACCELERATE]]

An update is *finished* when some rank's loop has logged it, and *stepped* when some rank's optimizer has made it. A
recovery lasts from the SIGKILL until the restarted job finishes an update.
"""

import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

JOB = Path(__file__).with_name("chaos_job.py")
PATIENCE = 180


class Event(NamedTuple):
    time: float
    pid: int
    rank: int
    name: str
    value: str


class Kill(NamedTuple):
    finished_lost: int
    stepped_lost: int
    seconds: float


@dataclass
class Outcome:
    kills: list[Kill]
    updates: int
    digests: set[str]


class Job:
    """A launched job, and the events that its ranks have written."""

    def __init__(self, launcher: list[str], folder: Path, library: str) -> None:
        self.folder = folder
        self.events: list[Event] = []
        (folder / "events").touch()
        self._file = (folder / "events").open()
        with (folder / "output").open("w") as output:
            command = [sys.executable, "-m", *launcher, str(JOB), str(folder), library]
            self.process = subprocess.Popen(command, stdout=output, stderr=output)

    def wait_for(self, name: str, after: int, count: int = 1) -> list[Event]:
        """The first `count` events of this name among those from number `after` on."""
        deadline = time.monotonic() + PATIENCE
        while True:
            has_ended = self.process.poll() is not None
            for words in map(str.split, self._file.readlines()):
                self.events.append(Event(float(words[0]), int(words[1]), int(words[2]), words[3], words[4]))
            if len(found := [event for event in self.events[after:] if event.name == name]) >= count:
                return found[:count]
            if has_ended or time.monotonic() > deadline:
                raise RuntimeError(f"No {name} came:\n{(self.folder / 'output').read_text()[-3000:]}")
            time.sleep(0.01)

    def latest(self, name: str, pids: set[int]) -> int:
        return max(int(event.value) for event in self.events if event.name == name and event.pid in pids)

    def end_at(self, update: int) -> None:
        (self.folder / "end.new").write_text(str(update))
        (self.folder / "end.new").rename(self.folder / "end")

    def close(self) -> None:
        self._file.close()
        self.process.terminate()
        self.process.wait()


def paceline_launcher(ranks: int, *flags: str) -> list[str]:
    return ["paceline", "launch", "--no_config", "--cpu", f"--num_processes={ranks}", "--max_restarts=100000", *flags]


def torchrun(ranks: int) -> list[str]:
    return [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
        "--max-restarts=1000",
    ]


def run(launcher: list[str], ranks: int, kills: int, seed: int, library: str = "paceline", end: int = 0) -> Outcome:
    """Kill a rank so many times, and then let the job go on to update `end`, or else for a few more."""
    choices = random.Random(seed)
    results = []
    with tempfile.TemporaryDirectory() as folder:
        job = Job(launcher, Path(folder), library)
        try:
            if end and not kills:
                job.end_at(end)
            resumed = job.wait_for("resumed", 0, ranks)
            for _ in range(kills):
                kill, resumed = _kill_one(job, resumed, choices)
                results.append(kill)
            if kills:
                end = job.latest("finished", {event.pid for event in resumed}) + 20
                job.end_at(end)
            digests = {event.value for event in job.wait_for("digest", 0, ranks)}
            job.process.wait(PATIENCE)
            return Outcome(results, job.latest("finished", {event.pid for event in resumed}), digests)
        finally:
            job.close()


def _kill_one(job: Job, resumed: list[Event], choices: random.Random) -> tuple[Kill, list[Event]]:
    """The instant is spread evenly over some ten updates, so it falls in each part of a step, and of a save."""
    ranks = len(resumed)
    start = job.events.index(resumed[-1])
    first, *_, last = job.wait_for("finished", start, 3 * ranks)
    time.sleep(choices.uniform(0, 5 * (last.time - first.time)))
    seen = len(job.events)
    killed_at = time.time()
    os.kill(choices.choice(sorted(resumed, key=lambda event: event.rank)).pid, signal.SIGKILL)
    again = job.wait_for("resumed", seen, ranks)
    (next_update,) = job.wait_for("finished", job.events.index(again[0]))
    old = {event.pid for event in resumed}
    lost = [job.latest(name, old) - int(again[0].value) for name in ("finished", "stepped")]
    return Kill(*lost, next_update.time - killed_at), again


def uninterrupted(updates: int, library: str = "paceline", ranks: int = 2) -> set[str]:
    launcher = paceline_launcher(ranks, "--no_standby") if library == "paceline" else torchrun(ranks)
    return run(launcher, ranks, 0, 0, library, end=updates).digests


def row(name: str, outcome: Outcome, is_same: bool | None) -> None:
    kills = outcome.kills
    seconds = sorted(kill.seconds for kill in kills)
    cells = [name, str(len(kills))]
    for lost in ([kill.finished_lost for kill in kills], [kill.stepped_lost for kill in kills]):
        cells.append(f"{Counter(lost)[0] / len(kills):.0%} none, at most {max(lost)}")
    cells.append(f"{statistics.median(seconds):.2f} s, at most {seconds[-1]:.2f}")
    cells.append({True: "the same", False: "**another**", None: "not compared"}[is_same])
    print(f"| {' | '.join(cells)} |", flush=True)


def main(kills: int = 100, kills_of_peer: int = 8) -> None:
    os.environ.update(OMP_NUM_THREADS="1", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    print("| Job | Kills | Finished updates lost | Stepped updates lost | Recovery: median | Digest |\n|" + "---|" * 6)
    for ranks in (3, 4):
        outcome = run(paceline_launcher(ranks), ranks, kills, seed=ranks)
        row(f"Paceline, {ranks} ranks", outcome, outcome.digests == uninterrupted(outcome.updates))
    if kills_of_peer:
        row("The same on 3, with `--no_standby`", run(paceline_launcher(3, "--no_standby"), 3, kills_of_peer, 0), None)
        outcome = run(torchrun(3), 3, kills_of_peer, 0, "accelerate")
        is_same = outcome.digests == uninterrupted(outcome.updates, "accelerate", 3)
        row("Accelerate under `torchrun --max-restarts`, 3 ranks", outcome, is_same)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
