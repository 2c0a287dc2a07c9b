"""What a run's figures suggest. Each piece of advice names the figure that it rests on."""

import math
import statistics

from paceline.history.story import Story
from paceline.history.wording import counted, duration

_WORTH_A_WORD = 0.1
"""A share of the time."""
_UNEVEN = 1.2
_SLOW_RESTART_SECONDS = 5
_IN_TRAINER = "Trainer calls it save_steps."


def advise(story: Story) -> list[str]:
    """Sentences, of which there may be none."""
    rules = (_on_silence, _on_data, _on_waiting, _on_lost_updates, _on_interval, _on_restarts)
    return [sentence for rule in rules if (sentence := rule(story))]


def _of_running_time(story: Story, name: str) -> float:
    return story.shares[name] / max(1 - story.shares["restarting"], 1e-9)


def _on_silence(story: Story) -> str | None:
    if story.silent_seconds is None:
        return None
    usual = duration(story.attempts[-1].seconds_per_update)
    return (
        f"The last {story.unit} was {duration(story.silent_seconds)} ago, and one takes {usual}. Unless the script is "
        "evaluating or the like, it hangs. The launcher's --hang_limit reports and restarts such a job."
    )


def _on_data(story: Story) -> str | None:
    share = _of_running_time(story, "data")
    if share < _WORTH_A_WORD:
        return None
    found = f"The loop waits for data {share:.0%} of the time that it runs."
    workers = story.attempts[-1].workers
    if workers is None:
        return f"{found} Give its loader more workers."
    share = max(share, story.slowest.data_share if story.slowest else 0)  # The others wait for that rank's data too.
    # Without workers the wait is all the reading. With them, it is what they lack for keeping pace.
    enough = math.ceil(max(workers, 1) * (1 if workers else share) / max(1 - share, 0.05))
    more = max(enough, workers + 1)
    return f"{found} Its loader has num_workers={workers}. Try more workers: {more}, if there are cores for them."


def _on_waiting(story: Story) -> str | None:
    share = _of_running_time(story, "waiting")
    if share < _WORTH_A_WORD or (slowest := story.slowest) is None:
        return None
    found = f"The ranks wait for each other {share:.0%} of the time that they run"
    if slowest.times_the_others < _UNEVEN:
        return f"{found}, and none is much the slowest. Fewer collective calls, or larger batches, would lower that."
    place = "its data" if slowest.data_share > 0.25 else "its device, or work that only it does"
    times = f"{slowest.times_the_others:.1f} times as long as the others"
    return f"{found}. Rank {slowest.rank} takes {times}: look at {place}."


def _on_lost_updates(story: Story) -> str | None:
    costly = [one.updates_lost or 0 for one in story.attempts if one.stop in ("exception", "failure")]
    if max(costly, default=0) <= 1:
        return None
    return (
        f"Exceptions and the deaths of single processes cost {counted(sum(costly), story.unit)}. With "
        "checkpoint(on_failure=True), or --save_on_failure for Trainer, the processes that survive one save the last."
    )


def _on_interval(story: Story) -> str | None:
    """Young's rule: the best time between saves is the root of 2 x a save's cost x the time between failures."""
    attempts = story.attempts
    saves = sum(one.saves for one in attempts)
    updates = sum(one.last_update - one.first_update for one in attempts)
    if not saves or not updates:
        return None
    cost = story.shares["saving"] * story.seconds / saves
    running = story.seconds * (1 - story.shares["restarting"])
    failures = sum(one.has_failed and (one.updates_lost or 0) > 1 for one in attempts)
    best = math.sqrt(2 * cost * running / max(failures, 1))
    every = max(round(best / max((running - cost * saves) / updates, 1e-9)), 1)
    present = story.save_interval or updates / saves
    found = f"A save stalls the loop for {duration(cost)}"
    if failures and not 0.5 < every / present < 2:
        rate = f"the run loses updates to a failure every {duration(running / failures)}"
        better = f"The best checkpoint interval for that is every={every:,}, not about {present:,.0f}"
        return f"{found}, and {rate}. {better}. {_IN_TRAINER}"
    if not failures and every > 2 * present and _of_running_time(story, "saving") > _WORTH_A_WORD / 2:
        better = f"A checkpoint interval of every={every:,} or more would do, not about {present:,.0f}"
        return f"{found}, and no failure has cost updates. {better}. {_IN_TRAINER}"
    return None


def _on_restarts(story: Story) -> str | None:
    failed = [one for one in story.attempts[:-1] if one.has_failed]
    seconds = statistics.median([one.restart_seconds for one in failed] or [0.0])
    if story.shares["restarting"] < _WORTH_A_WORD or seconds < _SLOW_RESTART_SECONDS:
        return None
    found = f"A restart takes {duration(seconds)}."
    if all(one.was_relaunched for one in failed):
        return f"{found} The launcher's --standby_imports takes the script's imports out of that."
    return f"{found} With --max_restarts, paceline launch starts the job again at once."
