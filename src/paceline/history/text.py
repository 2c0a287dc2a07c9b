"""A run's story for a terminal."""

import textwrap

from paceline.history import wording
from paceline.history.story import SHARES, Story
from paceline.history.wording import printable

_BAR = 40


def render(location: str, story: Story, advice: list[str]) -> str:
    """Plain text, without colours."""
    lines = [f"{label:<10}{printable(text)}" for label, text in [("run", location), *wording.summary(story)]]
    lines += ["", "Where the time went"]
    for key, name in SHARES.items():
        share = story.shares[key]
        lines.append(f"  {name:<24}{share:>6.1%}  {'#' * round(share * _BAR)}".rstrip())
    lines += ["", "Attempts"]
    for number, attempt in enumerate(story.attempts, start=1):
        span = f"{story.unit} {attempt.first_update:,} to {attempt.last_update:,}"
        size = wording.counted(attempt.processes, "process")
        lines.append(f"  {number}. {wording.moment(attempt.started)}, {size}, {span}")
        outcome = "; ".join(filter(None, [printable(attempt.cause), wording.cost(attempt, story.unit)]))
        lines.append(f"     {outcome}")
    lines += ["", "Advice"]
    for sentence in advice or ["None: no share of the time is large enough to be worth a change."]:
        lines += textwrap.wrap(sentence, 100, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False)
    return "\n".join(lines)
