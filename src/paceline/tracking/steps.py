"""Which step a call of `log` belongs to, and whether the job logged it before its checkpoint.

A resumed script runs its first lines again, and with them the calls of `log` that come before its loop. So a
checkpoint holds the job's *opening*, which is what it logged before it trained, and the values of its last step.
Until the resumed job trains, it leaves out the values that are among those.
"""

from typing import Any

from paceline.core.pickling import pickled
from paceline.tracking.values import warn_first_value_stays

_MOST_OPENING_VALUES = 1000


@pickled("known", "_opening", "_opening_is_over", "_is_resumed", "_last_step", "_last_values", "_script_gives_steps")
class Steps:
    """What the built-in trackers have been given. Values are held as short texts, under `"STEP KEY"`."""

    def __init__(self) -> None:
        self.known: dict[str, str] = {}
        """The values that a resumed script may log again on its way to the loop."""
        self._opening: dict[str, str] = {}
        self._opening_is_over = False
        self._is_resumed = False
        self._last_step = 0
        self._last_values: dict[str, str] = {}
        """Those of `_last_step`, under their keys alone."""
        self._script_gives_steps = False

    def choose(self, values: dict[str, Any], step: int | None, updates: int) -> int:
        """Without a step: the script's last one, or else the count of updates; one more if a key is there already."""
        if step is not None:
            self._script_gives_steps = True
            return step
        step = self._last_step if self._script_gives_steps else max(self._last_step, updates)
        is_taken = step == self._last_step and not self._last_values.keys().isdisjoint(values)
        return step + 1 if is_taken else step

    def knows(self, values: dict[str, Any], step: int) -> bool:
        """Whether the saved job logged all these keys at this step."""
        return all(_entry(step, key) in self.known for key in values)

    def note(self, values: dict[str, Any], step: int, has_trained: bool) -> dict[str, Any]:
        """Take note of a call of `log`, and return its values that the run does not have yet."""
        texts = {key: _as_text(value) for key, value in values.items()}
        if has_trained or not self.knows(values, step):
            self._last_values = self._last_values | texts if step == self._last_step else texts
            self._last_step = step
        if has_trained or self._is_resumed or len(self._opening) + len(values) > _MOST_OPENING_VALUES:
            self._opening_is_over = True
        if has_trained:
            return values
        for key, text in texts.items():
            if self.known.get(_entry(step, key), text) != text:
                warn_first_value_stays("the run", key)
            if not self._opening_is_over:
                self._opening[_entry(step, key)] = text
        return {key: value for key, value in values.items() if _entry(step, key) not in self.known}

    def only_repeats(self, state: dict[str, Any]) -> bool:
        """Whether a saved job began with everything that this one has logged."""
        return not self._opening_is_over and self._opening.items() <= state["known"].items()

    def state(self) -> dict[str, Any]:
        """This part of a checkpoint."""
        return {
            "known": self._opening,
            "last": self._last_step,
            "values": self._last_values,
            "is_given": self._script_gives_steps,
        }

    def load(self, state: dict[str, Any]) -> None:
        """Go on from a `state`."""
        self._is_resumed = True
        self._opening = state["known"]
        self._last_step = state["last"]
        self._last_values = state["values"]
        self._script_gives_steps = state["is_given"]
        self.known = self._opening | {_entry(self._last_step, key): text for key, text in self._last_values.items()}


def _entry(step: int, key: str) -> str:
    return f"{step} {key}"


def _as_text(value: Any) -> str:
    return repr(value)[:64] if isinstance(value, int | float | str) else ""
