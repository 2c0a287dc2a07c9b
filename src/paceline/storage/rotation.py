"""Which numbered checkpoints stay, and the removal of the others. This module needs no torch.

`info["keeping"]` has a checkpoint's `Keeping`. A metric that comes after the save has a manifest of its own beside the
checkpoint's, with the same key. So a restarted job spares the best ones before it has been told of any metric.
"""

import math
import uuid
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from typing import Any

from paceline.core.errors import CheckpointError
from paceline.storage import catalog
from paceline.storage.base import Status, writing
from paceline.storage.choose import storage_for

_ATTACHED = "paceline-metric.json"


@dataclass(frozen=True, slots=True)
class Keeping:
    """What `checkpoint()` had been told at a save. The fields are the keys in a manifest."""

    progress: int = 0
    metric: float | None = None
    mode: str | None = None
    keep_best: int | None = None
    keep_every: int | None = None
    is_milestone: bool = False
    """It stands for a multiple of `keep_every`."""

    def after(self, earlier: "Keeping") -> "Keeping":
        """With the earlier one's rules, where this has none."""
        rules = {name: getattr(self, name) or getattr(earlier, name) for name in ("mode", "keep_best", "keep_every")}
        return replace(self, **rules)

    def stored(self) -> dict[str, Any]:
        """For a manifest. A metric that is not finite is never the best, and JSON has no word for it."""
        return asdict(self if self.metric is None or math.isfinite(self.metric) else replace(self, metric=None))


@dataclass(frozen=True, slots=True)
class _Record:
    series: str | None
    keeping: Keeping


def attach(checkpoint: str, keeping: Keeping) -> None:
    """Replace a committed checkpoint's `Keeping`."""
    draft = storage_for(checkpoint).begin(checkpoint, uuid.uuid4().hex, _ATTACHED)
    with writing(draft):
        draft.commit({"id": catalog.info(checkpoint)["id"], "keeping": keeping.stored()}, {})


def keeping_of(checkpoint: str, info: dict[str, Any]) -> Keeping:
    """`info` is the checkpoint's."""
    storage = storage_for(checkpoint)
    if storage.status(checkpoint, _ATTACHED) is Status.COMMITTED:
        try:
            attached = storage.open(checkpoint, _ATTACHED).manifest.info
        except CheckpointError:
            return Keeping(is_milestone=True)  # It may be the best.
        info = attached if attached["id"] == info.get("id") else info
    return Keeping(**info.get("keeping", {"progress": info.get("updates", 0)}))


def best(project: str, damaged: Collection[str]) -> str | None:
    """The checkpoint with the best metric."""
    storage = storage_for(project)
    locations = [storage.join(project, name) for name in catalog.numbered(project).values()]
    infos = {one: catalog.info(one) for one in locations if storage.absolute(one) not in damaged}
    keepings = {one: keeping_of(one, info) for one, info in infos.items() if info.get("series") == "checkpoint"}
    return next(iter(_best_first(keepings, _rules(keepings.values()))), None)


class Rotation:
    """One job's. It reads a checkpoint's manifest when it first meets that, and not at each save."""

    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}
        self._tidied: set[str] = set()

    def forget(self, checkpoint: str) -> None:
        """It has been saved again, or given a metric."""
        self._records.pop(checkpoint, None)

    def run(self, project: str, newest: str, series: str, keep: int | None, damaged: Collection[str]) -> None:
        """Clear what killed saves left before `newest`, and remove those of its series that no rule keeps."""
        if keep is None and project in self._tidied:
            return
        storage = storage_for(project)
        locations = [storage.join(project, name) for name in catalog.numbered(project).values()]
        older = locations[: locations.index(newest)] if newest in locations else []
        for location in locations[-(keep or 0) - 1 :]:  # Nothing goes on the word of an old look at those that stay.
            self.forget(location)
        records = {location: self._record(location, location != newest) for location in (*older, newest)}
        self._tidied.add(project)
        members = {one: record.keeping for one, record in records.items() if record and record.series == series}
        for location in () if keep is None else _surplus(members, newest, keep, damaged):
            self._remove(location)

    def _record(self, location: str, tidies: bool) -> _Record | None:
        if location in self._records:
            return self._records[location]
        storage = storage_for(location)
        if not (info := catalog.info(location)):
            if tidies and storage.status(location) is not Status.UNTOUCHED and not catalog.is_checkpoint(location):
                self._remove(location)
            return None
        if tidies:
            storage.clear_leftovers(location)
        self._records[location] = _Record(info.get("series"), keeping_of(location, info))
        return self._records[location]

    def _remove(self, location: str) -> None:
        storage = storage_for(location)
        self.forget(location)
        if storage.status(location, _ATTACHED) is not Status.UNTOUCHED:
            storage.remove(location, _ATTACHED)
        storage.remove(location)


def _surplus(members: dict[str, Keeping], newest: str, keep: int, damaged: Collection[str]) -> list[str]:
    """`members` has the oldest first. Damaged ones count as older than all."""
    whole = {one: keeping for one, keeping in members.items() if one not in damaged or one == newest}
    in_order = sorted(members, key=whole.__contains__)
    stay = {newest, *in_order[-keep:], *_kept_for_good(whole)}
    return [one for one in members if one not in stay]


def _rules(oldest_first: Collection[Keeping]) -> Keeping:
    rules = Keeping()
    for keeping in oldest_first:
        rules = keeping.after(rules)
    return rules


def _best_first(keepings: dict[str, Keeping], rules: Keeping) -> list[str]:
    """Of equal ones, the older comes first."""
    sign = -1 if rules.mode == "max" else 1
    metrics = {location: sign * one.metric for location, one in keepings.items() if one.metric is not None}
    return sorted(metrics, key=metrics.__getitem__)


def _kept_for_good(keepings: dict[str, Keeping]) -> list[str]:
    rules = _rules(keepings.values())
    every = rules.keep_every
    milestones = [one for one, keeping in keepings.items() if keeping.is_milestone]
    multiples = [
        one for one, keeping in keepings.items() if every and keeping.progress and not keeping.progress % every
    ]
    return [*milestones, *multiples, *_best_first(keepings, rules)[: rules.keep_best or 0]]
