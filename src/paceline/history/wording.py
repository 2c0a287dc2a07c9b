"""Figures as a reader gets them, in the terminal and on the page alike."""

from datetime import datetime

from paceline.history.story import Stint, Story

_UNITS = ((86_400, "days"), (3_600, "h"), (60, "min"), (1, "s"))


def duration(seconds: float) -> str:
    """In the largest unit of which there are two."""
    if seconds < 1:
        return f"{1000 * seconds:.0f} ms" if seconds >= 0.01 else f"{1000 * seconds:.1f} ms"
    size, unit = next((size, unit) for size, unit in _UNITS if seconds >= 2 * size or size == 1)
    return f"{seconds / size:.1f} {unit}"


def counted(number: int, noun: str) -> str:
    """Such as `1 update` and `2 batches`."""
    ending = "" if number == 1 else "es" if noun.endswith(("ch", "ss")) else "s"
    return f"{number:,} {noun}{ending}"


def moment(time: float) -> str:
    """In the reader's time zone."""
    return datetime.fromtimestamp(time).astimezone().isoformat(" ", "seconds")


def summary(story: Story) -> list[tuple[str, str]]:
    """The run's main figures, each with its label."""
    rows = [
        ("state", _state(story)),
        ("progress", f"{counted(story.updates, story.unit)} in {duration(story.seconds)}"),
        ("speed", f"{story.samples_per_second:,.1f} samples/s" if story.samples_per_second else "no prepared loader"),
        ("goodput", f"{story.goodput:.1%}"),
        ("saves", f"{sum(one.saves for one in story.attempts):,}"),
    ]
    if story.slowest is not None:
        rows.append(
            ("slowest", f"rank {story.slowest.rank}, {story.slowest.times_the_others:.2f} times the others' work")
        )
    return rows


def _state(story: Story) -> str:
    if story.silent_seconds is not None:
        return f"running, but with no {story.unit} for {duration(story.silent_seconds)}"
    last = story.attempts[-1]
    return last.cause if last.stop in ("running", "finished") else f"stopped: {last.cause}"


def cost(attempt: Stint, unit: str) -> str:
    """What an attempt's stop has cost, once that is known."""
    if attempt.updates_lost is None or (not attempt.updates_lost and not attempt.restart_seconds):
        return ""
    restart = f", {duration(attempt.restart_seconds)} to restart" if attempt.restart_seconds else ""
    fate = "made again" if attempt.stop in ("finished", "loaded") else "lost"
    return f"{counted(attempt.updates_lost, unit)} {fate}{restart}"


def printable(text: str) -> str:
    """A user's text on one line, with nothing in it that a terminal would act on."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
