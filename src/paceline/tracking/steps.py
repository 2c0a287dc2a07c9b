"""Which step a call of `log` belongs to, and whether the job logged it before its checkpoint."""

from typing import Any

from paceline.tracking.values import kept_first

_MOST = 1000


class Steps:
    def __init__(self) -> None:
        self.known: dict[str, str] = {}
        """By step and key, the values that a resumed script may log again on its way to the loop."""
        self._opening: dict[str, str] = {}
        self._last, self._values, self._is_given = 0, dict[str, str](), False
        self._is_resumed = self._went_on = False

    def number(self, values: dict[str, Any], step: int | None, updates: int) -> int:
        """Without a step: the script's last one, or else the count of updates; one more if a key is there already."""
        if step is not None:
            self._is_given = True
            return step
        number = self._last if self._is_given else max(self._last, updates)
        return number + (number == self._last and not self._values.keys().isdisjoint(values))

    def knows(self, values: dict[str, Any], step: int) -> bool:
        return all(f"{step} {key}" in self.known for key in values)

    def note(self, values: dict[str, Any], step: int, trained: bool) -> dict[str, Any]:
        """Returns the values that are new."""
        texts = {key: repr(it)[:64] if isinstance(it, int | float | str) else "" for key, it in values.items()}
        if trained or not self.knows(values, step):
            self._last, self._values = step, (self._values if step == self._last else {}) | texts
        self._went_on |= trained or self._is_resumed or len(self._opening) + len(values) > _MOST
        if trained:
            return values
        for key, text in texts.items():
            if self.known.get(f"{step} {key}", text) != text:
                kept_first("the run", key)
            if not self._went_on:
                self._opening[f"{step} {key}"] = text
        return {key: it for key, it in values.items() if f"{step} {key}" not in self.known}

    def only_repeats(self, state: dict[str, Any]) -> bool:
        """Whether a saved job began with everything that this one has logged."""
        return not self._went_on and self._opening.items() <= state["known"].items()

    def state(self) -> dict[str, Any]:
        return {"known": self._opening, "last": self._last, "values": self._values, "is_given": self._is_given}

    def load(self, state: dict[str, Any]) -> None:
        self._opening, self._is_resumed = state["known"], True
        self._last, self._values, self._is_given = state["last"], state["values"], state["is_given"]
        self.known = self._opening | {f"{self._last} {key}": text for key, text in self._values.items()}
