"""Why two runs differ. What Paceline itself said in the run comes before any guess."""

from collections.abc import Sequence

from paceline.verify.compare import Comparison, Difference, Part
from paceline.verify.stops import Kind, Stop
from paceline.verify.trace import Alarm, Moment, Trace

_MOST_NAMES = 8
_VARIABLES = "Keep it in accelerator.variables()."
_OWN_GENERATOR = "Draw from torch's, numpy's or Python's global generator"
_OWN_COUNT = (
    "the script counts its steps or epochs itself, or ends on state that no checkpoint holds. Use "
    "accelerator.epochs(), steps(), enumerate() or variables()."
)
_LATE_CHECK = (
    "the loop looks at its limit only after it has trained, or the limit is a counter of its own. Use "
    "accelerator.steps(loader, max_updates) or accelerator.epochs(), or test accelerator.updates before the step."
)
_UNPREPARED = (
    "the loop trains on no prepared loader, so no checkpoint holds its place in the data. Pass the loader to "
    "accelerator.prepare, or keep the place in accelerator.variables()."
)


def explained(comparison: Comparison, difference: Difference, stop: Stop | None, alarms: Sequence[Alarm]) -> str:
    """The difference and its cause. `stop` is None for a fresh run, and `alarms` are Paceline's warnings about it."""
    found = difference.text if stop is None else f"{difference.text}, after a resume from a save {stop}"
    crash = comparison.other.crash
    if difference.part is Part.CRASH and crash is not None and crash.origin:
        return f"{found}."  # Paceline's error has the cause and the remedy.
    if alarms and difference.part is not Part.NOT_LOADED:
        return f"{found}. Cause: {alarms[0]}" + ("" if _has_loader(comparison.reference) else f" Also, {_UNPREPARED}")
    if comparison.is_resized:
        cause = _of_resize(comparison, difference)
    else:
        cause = _of_fresh_run(comparison, difference) if stop is None else _of_resume(comparison, difference, stop)
    return f"{found}. Likely cause: {cause}"


def _of_resize(comparison: Comparison, difference: Difference) -> str:
    if not comparison.reference.reproducible and difference.part is not Part.CRASH:
        return "equal bits on other numbers of processes need global_batch_size and reproducible=True."
    return f"something in the script depends on num_processes or process_index, and shows in {difference.part.value}."


def _of_fresh_run(comparison: Comparison, difference: Difference) -> str:
    other = comparison.other
    if comparison.reference.initial_weights != other.initial_weights:
        return "the model starts from other weights in each run. Call set_seed before building it."
    first_save = min((moment.update for moment in other.moments if moment.key in other.saved), default=None)
    if difference.part is Part.CRASH:
        return "the script fails when it is saved, as in a save hook or a state_dict, or when it is run a second time."
    if first_save is not None and first_save < difference.update:
        return (
            f"saving changes the run: two fresh runs agree until one is saved after {other.unit} {first_save}. A save "
            "hook or a state_dict must change nothing, and draw no random numbers. Otherwise, something is not seeded."
        )
    if difference.part is Part.DATA:
        return (
            "the dataset, sampler or collate function draws from a generator of its own that is not seeded, or the "
            f"data is made before set_seed. {_OWN_GENERATOR}, and call set_seed first."
        )
    return (
        "two fresh runs differ. Call set_seed first, seed any generator of the script's own, and use deterministic "
        "kernels: set_seed(seed, deterministic=True)."
    )


def _of_resume(comparison: Comparison, difference: Difference, stop: Stop) -> str:
    part = difference.part
    if part is Part.NOT_LOADED:
        return "the script does not call accelerator.resume(). Call it after prepare."
    if part is Part.CRASH:
        return _of_crash(difference, stop)
    named = _suspects(comparison, difference.update)
    if part is Part.COUNT:
        return _LATE_CHECK if stop.kind is Kind.AT_END and stop.moment.in_pass else _OWN_COUNT + named
    if part is Part.LOG:
        return (
            f"the value or its step comes from a list, sum or counter that a resume starts again. {_VARIABLES}{named}"
        )
    if difference.update == stop.moment.update + 1 and _changes_after_save(comparison.reference, stop.moment, part):
        return (
            f"the script changes the {part.value} after its save, in the same body, and a resume does not run the rest "
            "of that body. Save at its end."
        )
    return _of_later_update(comparison, difference) + named


def _of_later_update(comparison: Comparison, difference: Difference) -> str:
    part = difference.part
    has_other_suspect = part is Part.RATE or comparison.changed(difference.update, "other state")
    if not (has_other_suspect or _has_loader(comparison.reference)):
        return _UNPREPARED
    if part is Part.DATA and comparison.has_shifted_batches(difference.update):
        return (
            "the batches are right, but the resumed loop takes them at other updates. It chooses among loaders, or "
            "skips or holds batches, by a count or a list of its own. Use accelerator.enumerate(loader), or keep "
            "that in accelerator.variables()."
        )
    cause = _of_update(comparison, difference)
    if not has_other_suspect and part is not Part.DATA and comparison.takes_more_batches(difference.update):
        cause = (
            "the save counted some batches as read ahead, and the resumed run got them again. If the loop had joined "
            f"or skipped them, do that in the dataset or the collate function. Otherwise: {cause}"
        )
    return cause


def _has_loader(trace: Trace) -> bool:
    return any(entry["data"] for records in trace.updates.values() for entry in records.values())


def _changes_after_save(reference: Trace, saved: Moment, part: Part) -> bool:
    end = [moment for moment in reference.moments if moment.body == saved.body][-1]
    if part is Part.RATE:
        return end.rates != saved.rates
    return part is Part.GENERATORS and end.generators != saved.generators


def _of_update(comparison: Comparison, difference: Difference) -> str:
    match difference.part:
        case Part.DATA:
            return (
                "the dataset, sampler or collate function keeps a generator of its own, or other state, that Paceline "
                f"cannot see. {_OWN_GENERATOR}, or give it a state_dict. If batches come twice or not at all, the "
                "loop skips or joins them, or counts them itself: use accelerator.enumerate(loader)."
            )
        case Part.RATE:
            return "a scheduler was not passed to accelerator.prepare, or the rate follows an unsaved counter."
        case Part.GENERATORS:
            return f"the script draws or seeds by a counter or flag that no checkpoint holds. {_VARIABLES}"
    generators = _generators(comparison.reference, difference.update)
    if generators and not comparison.changed(difference.update, "other state"):
        return (
            f"a generator of the script's own ({generators}), or other state that no checkpoint holds. "
            f"{_OWN_GENERATOR}, and keep counters in accelerator.variables()."
        )
    return (
        "state that no checkpoint holds, such as a counter, a moving average, or a scheduler that was not prepared. "
        "Pass it to accelerator.register_for_checkpointing or accelerator.prepare, or keep it in "
        "accelerator.variables()."
    )


def _of_crash(difference: Difference, stop: Stop) -> str:
    is_at_once = difference.update == stop.moment.update
    if is_at_once and stop.moment.in_pass and stop.kind in (Kind.LAST_BATCH, Kind.AT_END):
        return (
            "after a save at the last batch the resumed pass is empty, so what the loop's body collects or assigns is "
            f"missing after it. {_VARIABLES}"
        )
    return f"the script needs a value from the part of the run that a resume does not repeat. {_VARIABLES}"


def _suspects(comparison: Comparison, update: int) -> str:
    names = comparison.changed(update, "other state") or comparison.changed(update, "variables")
    return f" These variables differ after the resume: {', '.join(names[:_MOST_NAMES])}." if names else ""


def _generators(trace: Trace, update: int) -> str:
    return ", ".join(trace.updates[update].get(0, {}).get("generators", [])[:_MOST_NAMES])
