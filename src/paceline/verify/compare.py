"""Comparing what two runs under `paceline verify` recorded, and guessing why they differ."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

UpdateRecords = dict[int, dict[str, Any]]
"""What each rank recorded of one update."""

_PARTS = ("data", "random generators", "learning rate", "weights")
"""Each can make the later ones differ, so the first that differs is the one to report."""
_OWN_COUNT = "the script counts its steps or epochs itself. Use accelerator.updates and accelerator.epochs()."


@dataclass
class Trace:
    """What the ranks of one run recorded. The fields after `updates` have the names of the recorder's entries."""

    processes: int
    updates: dict[int, UpdateRecords] = field(default_factory=dict)
    """By their numbers, from 1."""
    initial_weights: int | None = None
    """Their fingerprint, before the first update."""
    reproducible: bool = False
    loaded: bool = False
    """The script loaded a checkpoint."""
    saves_itself: bool = False
    """The save was made in a `checkpoint()` of the script's."""
    saved_at: int = 0
    """The update after which the run was saved."""
    was_stopped: bool = False
    """The recorder killed the script, which had more updates to make."""

    @property
    def last_update(self) -> int:
        """The number of the last recorded update, or 0."""
        return max(self.updates, default=0)


def read(folder: Path, processes: int) -> Trace:
    """Read the ranks' logs. A later entry for an update replaces an earlier one, as with several optimizers."""
    trace = Trace(processes)
    for rank in range(processes):
        log = folder / f"{rank}.jsonl"
        lines = log.read_text().splitlines() if log.exists() else []
        for entry in map(json.loads, lines):
            if "update" in entry:
                trace.updates.setdefault(entry["update"], {})[rank] = entry
            elif rank == 0 or "was_stopped" in entry:
                for name, value in entry.items():
                    setattr(trace, name, value)
    return trace


def compare(reference: Trace, other: Trace, updates: range, resumed: bool = False) -> str | None:
    """The first difference in these updates with its likely cause, or None. `resumed` says that `other` should be."""
    if resumed and not other.loaded:
        return (
            f"update {updates[0]} differs in everything: the run began again instead of going on.\n"
            "Likely cause: the script does not call accelerator.resume(). Call it after prepare."
        )
    for number in updates:
        if number not in other.updates:
            return f"update {number} is missing.\nLikely cause: {_OWN_COUNT}"
        if part := _differing_part(reference, other, number):
            cause = _cause(part, reference, other, number, resumed)
            return f"update {number} differs in {part}.\nLikely cause: {cause}"
    if other.was_stopped and not reference.was_stopped and updates[-1] == reference.last_update:
        return f"the run goes on after update {updates[-1]}, where the first one ended.\nLikely cause: {_OWN_COUNT}"
    return None


def _differing_part(reference: Trace, other: Trace, number: int) -> str | None:
    resized = other.processes != reference.processes
    for part in _PARTS:
        if _value(reference.updates[number], part, resized) != _value(other.updates[number], part, resized):
            return part
    if not resized and _changed(reference, other, number, "other state"):
        return "other state"
    return None


def _value(records: UpdateRecords, part: str, resized: bool) -> Any:
    """Data counts whichever rank got it. After a resize, only the main rank has a counterpart for the rest."""
    if part == "data":
        return sorted(batch for entry in records.values() for batch in entry["data"])
    return records[0][part] if resized else [entry[part] for entry in records.values()]


def _cause(part: str, reference: Trace, other: Trace, number: int, resumed: bool) -> str:
    if other.processes != reference.processes:
        if not reference.reproducible:
            return "equal bits on other numbers of processes need global_batch_size and reproducible=True."
        return f"something in the script depends on num_processes or process_index, and reaches the {part}."
    if not resumed and reference.initial_weights != other.initial_weights:
        return "the model starts from other weights in each run. Call set_seed before building it."
    if part == "data":
        remedy = "Call set_seed before prepare."
        if resumed:
            remedy = "The loader must be a prepared one, in a loop over accelerator.epochs()."
        return (
            "the dataset, sampler or collate function draws from a generator of its own, or keeps state, that Paceline "
            f"cannot see. Draw from torch's, numpy's or Python's global generator, or give it a state_dict. {remedy}"
        )
    if not resumed:
        return (
            "two fresh runs differ. Call set_seed first, seed any generator of the script's own, and use deterministic "
            "kernels: set_seed(seed, deterministic=True)."
        )
    suspects = _changed(reference, other, number, "other state") or _changed(reference, other, number, "variables")
    named = f" These variables differ after the resume: {', '.join(suspects)}." if suspects else ""
    if part == "learning rate":
        return f"a scheduler was not passed to accelerator.prepare, or the rate follows an unsaved counter.{named}"
    if part == "random generators":
        return f"the script seeds or draws after resume(), in a way that the uninterrupted run did not.{named}"
    return (
        "state that no checkpoint holds, such as a moving average, or a scheduler that was not prepared. Pass it to "
        f"accelerator.register_for_checkpointing or accelerator.prepare.{named}"
    )


def _changed(reference: Trace, other: Trace, number: int, kind: str) -> list[str]:
    """The variables that differ at an update, of those that training changes."""
    expected = reference.updates[number][0][kind]
    found = other.updates[number][0][kind]
    history = [records[0][kind] for records in reference.updates.values()]

    def differs(name: str, values: dict[str, int]) -> bool:
        return name in values and values[name] != expected[name]

    return [name for name in expected if differs(name, found) and any(differs(name, values) for values in history)]
