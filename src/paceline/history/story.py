"""From a run's log to its figures. Times are seconds since 1970, and nothing here reads a file or a clock."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from typing import Any

from paceline.history.log import GROWTH, AttemptLog, Event, Totals

SHARES = {
    "computing": "computing",
    "data": "waiting for data",
    "waiting": "waiting for other ranks",
    "saving": "saving",
    "restarting": "restarting",
}
"""Where time goes: each one's key, and its name for a reader."""

_CAUSES = {
    "finished": "finished",
    "exit": "the script exited without end_training()",
    "loaded": "the script loaded another checkpoint",
    "signal": "saved and exited after a signal",
    "interrupt": "interrupted with Ctrl-C",
    "killed": "killed, with no time to record why",
    "running": "running",
}
_BY_CHOICE = ("finished", "exit", "loaded", "running")
_FAILURES = ("exception", "failure", "killed")


@dataclass(frozen=True)
class Stint:
    """One attempt, as a reader is told of it."""

    started: float
    ended: float
    processes: int
    workers: int | None
    first_update: int
    last_update: int
    samples: int
    stop: str
    """A key of `_CAUSES`, or `exception` or `failure`."""
    cause: str
    updates_lost: int | None
    """Those that the next attempt had to make again. None until there is one."""
    restart_seconds: float
    """From its end to the next attempt's first batch."""
    was_relaunched: bool
    """The launcher began the next attempt by itself."""
    seconds: dict[str, float]
    """By the keys of `SHARES`, without the restart."""
    saves: int

    @property
    def has_failed(self) -> bool:
        """Whether nobody meant it to stop."""
        return self.stop in _FAILURES

    @property
    def seconds_per_update(self) -> float:
        """Without the saving."""
        training = self.ended - self.started - self.seconds["saving"]
        return training / max(self.last_update - self.first_update, 1)


@dataclass(frozen=True)
class Slowest:
    """The rank with the most work of its own, in the longest attempt on several."""

    rank: int
    times_the_others: float
    """Its time for computing and data, over the others' median."""
    data_share: float


@dataclass(frozen=True)
class Story:
    """A run, across all its restarts."""

    unit: str
    """`update`, or `batch` for a loop without an optimizer."""
    updates: int
    samples_per_second: float
    """While it ran."""
    seconds: float
    shares: dict[str, float]
    goodput: float
    """The share of the time that went into updates which were kept, apart from saving them."""
    silent_seconds: float | None
    """Since the last update of a run that has not stopped, if that is far longer than its updates take."""
    save_interval: int | None
    """The usual number of updates between two saves, lately."""
    slowest: Slowest | None
    attempts: list[Stint]
    saves: list[dict[str, Any]]
    """Of a long run, a sample."""
    throughput: list[list[tuple[float, float]]]
    """For each attempt: times, and the samples a second up to each."""
    metrics: dict[str, list[tuple[int, float | None]]]
    """By name: updates, with the value that was logged there. None stands for one that was not finite."""

    @property
    def is_running(self) -> bool:
        """Whether the last attempt has not stopped."""
        return self.attempts[-1].stop == "running"


def tell(logs: Sequence[AttemptLog], is_running: bool, now: float = 0.0) -> Story:
    """`is_running` says that the last attempt's main process may be alive at the time `now`."""
    attempts = [_stint(own, following, is_running) for own, following in zip_longest(logs, logs[1:])]
    spent = {name: sum(one.seconds.get(name, 0.0) for one in attempts) for name in SHARES}
    running = sum(spent.values())
    spent["restarting"] = sum(one.restart_seconds for one in attempts)
    total = sum(spent.values()) or 1e-9
    redone = sum(
        min(one.updates_lost or 0, one.last_update - one.first_update) * one.seconds_per_update for one in attempts
    )
    return Story(
        unit=str(logs[-1].start.get("unit", "update")),
        updates=attempts[-1].last_update,
        samples_per_second=sum(one.samples for one in attempts) / running if running else 0.0,
        seconds=total,
        shares={name: seconds / total for name, seconds in spent.items()},
        goodput=max(running - spent["saving"] - redone, 0.0) / total,
        silent_seconds=_silence(attempts[-1], now),
        save_interval=next(filter(None, map(_save_interval, reversed(logs))), None),
        slowest=_slowest(logs),
        attempts=attempts,
        saves=[{key: save[key] for key in ("time", "update", "seconds", "kind")} for own in logs for save in own.saves],
        throughput=list(map(_throughput, logs)),
        metrics=_metrics(logs),
    )


def last_totals(own: AttemptLog) -> Totals:
    """The latest that an attempt has left."""
    at_start = Totals(own.start["time"], own.start["update"], 0, 0, 0, 0, 0, 0)
    return max([at_start, *_all_totals(own), *filter(None, [own.tip])], key=lambda totals: totals.elapsed)


def _all_totals(own: AttemptLog) -> list[Totals]:
    return [Totals(*event["totals"]) for event in own.progress if len(event["totals"]) == len(Totals._fields)]


def _stint(own: AttemptLog, following: AttemptLog | None, is_running: bool) -> Stint:
    totals = last_totals(own)
    stop, cause = _why_stopped(own, following, is_running)
    last_update = max([int(totals.update), *(event["update"] for event in (*own.stops, *own.saves))])
    is_restarted = following is not None and stop not in _BY_CHOICE
    ended = own.start["time"] + totals.elapsed
    return Stint(
        started=own.start["time"],
        ended=ended,
        processes=own.start["processes"],
        workers=own.start.get("workers"),
        first_update=own.start["update"],
        last_update=last_update,
        samples=int(totals.samples),
        stop=stop,
        cause=cause,
        updates_lost=None if following is None else max(last_update - following.start["update"], 0),
        restart_seconds=max(following.start["time"] - ended, 0.0) if following and is_restarted else 0.0,
        was_relaunched=bool(following and following.start.get("after")),
        seconds=_seconds(own, totals),
        saves=max(int(totals.saves), len(own.saves)),
    )


def _silence(last: Stint, now: float) -> float | None:
    seconds = now - last.ended
    return seconds if last.stop == "running" and seconds > 10 * max(last.seconds_per_update, 1) else None


def _save_interval(own: AttemptLog) -> int | None:
    updates = [save["update"] for save in own.saves[:GROWTH] if save["kind"] == "checkpoint"]
    gaps = [later - earlier for earlier, later in pairwise(updates)]
    return int(statistics.median_high(gaps)) if gaps else None


def _why_stopped(own: AttemptLog, following: AttemptLog | None, is_running: bool) -> tuple[str, str]:
    """An exception says most, and then the launcher's word, which the next attempt has recorded."""
    by_cause = {event["cause"]: event["detail"] for event in reversed(own.stops)}
    launchers_word = following.start.get("after") if following else None
    if "signal" not in by_cause and "exception" in by_cause:
        return "exception", by_cause["exception"]
    if launchers_word and "loaded" not in by_cause:
        return "failure", str(launchers_word).removesuffix(".")
    if "failure" in by_cause:
        return "failure", by_cause["failure"]
    stop = next(
        (cause for cause in by_cause if cause in _CAUSES), "running" if is_running and not following else "killed"
    )
    return stop, _CAUSES[stop]


def _ranks_in(own: AttemptLog) -> Event | None:
    return next((event["ranks"] for event in reversed(own.progress) if event.get("ranks")), None)


def _seconds(own: AttemptLog, totals: Totals) -> dict[str, float]:
    """The means over the ranks, where the log has them."""
    ranks = _ranks_in(own)
    names = ("data", "waiting", "saving")
    seconds = {name: ranks[name] * totals.elapsed if ranks else getattr(totals, name) for name in names}
    return {"computing": max(totals.elapsed - sum(seconds.values()), 0.0)} | seconds


def _slowest(logs: Sequence[AttemptLog]) -> Slowest | None:
    longest = max(filter(_ranks_in, logs), key=lambda own: last_totals(own).elapsed, default=None)
    if longest is None or (ranks := _ranks_in(longest)) is None:
        return None
    return Slowest(ranks["slowest"], ranks["slowest_busy"] / max(ranks["others_busy"], 1e-4), ranks["slowest_data"])


def _throughput(own: AttemptLog) -> list[tuple[float, float]]:
    last = last_totals(own)
    points = [Totals(own.start["time"], 0, 0, 0, 0, 0, 0, 0)]
    for totals in (*_all_totals(own), last):
        # Single steps are too uneven to show anything.
        if totals.elapsed - points[-1].elapsed > last.elapsed / 40 and totals.samples > points[-1].samples:
            points.append(totals)
    return [(now.time, (now.samples - then.samples) / (now.elapsed - then.elapsed)) for then, now in pairwise(points)]


def _metrics(logs: Sequence[AttemptLog]) -> dict[str, list[tuple[int, float | None]]]:
    """What an attempt logged past the next one's start has been made again, and is left out."""
    series: dict[str, dict[int, float | None]] = {}
    for own in logs:
        series = {
            name: {at: value for at, value in values.items() if at <= own.start["update"]}
            for name, values in series.items()
        }
        for event in own.progress:
            for name, (update, value) in event.get("metrics", {}).items():
                series.setdefault(name, {})[update] = value
    return {name: sorted(values.items()) for name, values in series.items() if values}
