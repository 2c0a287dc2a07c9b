"""Timing Paceline beside its peers in alternating rounds, and measuring the peak memory of each."""

import ctypes
import gc
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist

from paceline import broadcast_object_list
from paceline.cli import jobs

Work = dict[str, Callable[[], object]]
"""The same job for each library, by its name. Paceline is one of them.

A long job is a generator. The libraries then take turns at each `yield`, so that the machine's drift hits them alike.
"""

# In a process of its own, so that it sees the peak whoever holds the interpreter's lock.
_WATCHER = """
import contextlib, select, sys, psutil
root = psutil.Process(int(sys.argv[1]))
def used():
    total = 0
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss * (process != psutil.Process())
    return total
first = peak = used()
print(flush=True)
while not select.select([sys.stdin], [], [], 0.005)[0]:
    peak = max(peak, used())
print(peak - first)
"""


def seconds(action: Callable[[], object]) -> float:
    if dist.is_initialized():
        dist.barrier()
    start = time.perf_counter()
    action()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def in_turns(work: Work, between: Callable[[], object]) -> dict[str, float]:
    """The seconds that each job takes."""
    times, running = dict.fromkeys(work, 0.0), {name: _slices(job) for name, job in work.items()}
    while running:
        for name in list(running):
            times[name] += seconds(lambda name=name: next(running[name], False) or running.pop(name))
            between()
    return times


def spread(values: list[float]) -> str:
    """The median, with the quartiles if there are many values and else the range."""
    low, *_, high = statistics.quantiles(values) if len(values) > 20 else sorted(values)
    return f"{_rounded(statistics.median(values))} ({_rounded(low)} to {_rounded(high)})"


@contextmanager
def added_memory() -> Iterator[list[float]]:
    """Afterwards the list holds the most MB that this process and its children added. Shared pages count once."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    command = [sys.executable, "-c", _WATCHER, str(os.getpid())]
    result: list[float] = []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as watcher:
        watcher.stdout.readline()
        yield result
        result.append(int(watcher.communicate(b"\n")[0]) / 1e6)


def compare(title: str, work: Work, rounds: int = 5, between: Callable[[], object] = lambda: None) -> None:
    """Print a row: Paceline's speed relative to the fastest peer, the times of all, and the memory of those two."""
    names = list(work)
    times: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds + 1):
        order = names[number % len(names) :] + names[: number % len(names)]
        for name, taken in in_turns({name: work[name] for name in order}, between).items():
            times[name].append(taken)
    times = {name: values[1:] for name, values in times.items()}
    peers = sorted(set(names) - {"Paceline"}, key=lambda name: statistics.median(times[name]))
    peers = broadcast_object_list(peers)
    memory = {}
    for name in ("Paceline", peers[0]):
        with added_memory() as memory[name]:
            in_turns({name: work[name]}, between)
    if dist.is_initialized() and dist.get_rank():
        return
    ratios = [theirs / ours for theirs, ours in zip(times[peers[0]], times["Paceline"], strict=True)]
    medians = ", ".join(f"{name} {_rounded(statistics.median(times[name]) * 1000)}" for name in ["Paceline", *peers])
    print(
        f"| {title} | {spread(ratios)} | {medians} | {memory['Paceline'][0]:.0f} / {memory[peers[0]][0]:.0f} |",
        flush=True,
    )


def main(rows: Mapping[str, Callable[[], None]], processes: int = 1) -> None:
    """Run the rows that the command line names, or all, each in fresh processes."""
    script, *names = sys.argv
    if names[:1] == ["--here"]:
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        rows[names[1]]()
        return
    for name in names or rows:
        if processes == 1:
            subprocess.run([sys.executable, script, "--here", name], check=True)
        else:
            with jobs.launched(processes, [script, "--here", name], ["--cpu"]) as job:
                if job.wait():
                    raise SystemExit(job.returncode)


def _slices(job: Callable[[], object]) -> Iterator[bool]:
    if isinstance(result := job(), Generator):
        yield from (True for _ in result)


def _rounded(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
