"""Comparing what two runs under `paceline verify` recorded, and guessing why they differ."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Update = dict[int, dict[str, Any]]
"""What each rank recorded."""

_PARTS = ("data", "random generators", "learning rate", "weights")
_OWN_COUNT = "the script counts its steps or epochs itself. Use accelerator.updates and accelerator.epochs()."


@dataclass
class Trace:
    processes: int
    updates: dict[int, Update] = field(default_factory=dict)
    initial_weights: int | None = None
    reproducible: bool = False
    loaded: bool = False
    saves_itself: bool = False
    saved_at: int = 0
    was_stopped: bool = False


def read(folder: Path, processes: int) -> Trace:
    trace = Trace(processes)
    for rank in range(processes):
        log = folder / f"{rank}.jsonl"
        for entry in map(json.loads, log.read_text().splitlines() if log.exists() else ()):
            if "update" in entry:
                trace.updates.setdefault(entry["update"], {})[rank] = entry
            elif rank == 0 or "was_stopped" in entry:
                vars(trace).update(entry)
    return trace


def compare(reference: Trace, other: Trace, updates: range, resumed: bool = False) -> str | None:
    """The first difference with its likely cause, or None."""
    if resumed and not other.loaded:
        return (
            f"update {updates[0]} differs in everything: the run began again instead of going on.\n"
            "Likely cause: the script does not call accelerator.resume(). Call it after prepare."
        )
    resized = other.processes != reference.processes
    for number in updates:
        if number not in other.updates:
            return f"update {number} is missing.\nLikely cause: {_OWN_COUNT}"
        want, got = reference.updates[number], other.updates[number]
        part = next((part for part in _PARTS if _value(want, part, resized) != _value(got, part, resized)), None)
        if part is None and not resized and _changed(reference, other, number, "other state"):
            part = "other state"
        if part is not None:
            return (
                f"update {number} differs in {part}.\nLikely cause: {_cause(part, reference, other, number, resumed)}"
            )
    if other.was_stopped and not reference.was_stopped and updates[-1] == max(reference.updates):
        return f"the run goes on after update {updates[-1]}, where the first one ended.\nLikely cause: {_OWN_COUNT}"
    return None


def _value(update: Update, part: str, resized: bool) -> Any:
    if part == "data":
        return sorted(batch for entry in update.values() for batch in entry["data"])
    return update[0][part] if resized else [entry[part] for entry in update.values()]


def _cause(part: str, reference: Trace, other: Trace, number: int, resumed: bool) -> str:
    if other.processes != reference.processes:
        if not reference.reproducible:
            return "equal bits on other numbers of processes need global_batch_size and reproducible=True."
        return f"something in the script depends on num_processes or process_index, and reaches the {part}."
    if not resumed and reference.initial_weights != other.initial_weights:
        return "the model starts from other weights in each run. Call set_seed before building it."
    if part == "data":
        return (
            "the dataset, sampler or collate function draws from a generator of its own, or keeps state, that Paceline "
            "cannot see. Draw from torch's, numpy's or Python's global generator, or give it a state_dict. "
            + (
                "The loader must be a prepared one, in a loop over accelerator.epochs()."
                if resumed
                else "Call set_seed before prepare."
            )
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
    want, got = reference.updates[number][0][kind], other.updates[number][0][kind]
    history = [update[0][kind] for update in reference.updates.values()]
    differing = [name for name in want if got.get(name, want[name]) != want[name]]
    return [name for name in differing if any(values.get(name, want[name]) != want[name] for values in history)]
