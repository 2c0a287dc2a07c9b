"""Comparing what two runs under `paceline verify` recorded. `causes` says why they differ."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum

from paceline.verify.trace import Batch, Logged, Moment, Trace, UpdateRecords

_LONGEST_READ_AHEAD = 256


class Part(Enum):
    """What differs. Each of the first five can make the later ones differ."""

    DATA = "data"
    GENERATORS = "random generators"
    RATE = "learning rate"
    WEIGHTS = "weights"
    STATE = "other state"
    NOT_LOADED = "the start"
    CRASH = "a crash"
    COUNT = "the number of updates"
    LOG = "a logged value"


@dataclass(frozen=True, slots=True)
class Difference:
    """The first one between two runs."""

    part: Part
    update: int
    text: str


@dataclass(frozen=True, slots=True)
class Noise:
    """The names of what differs between two fresh runs whose weights agree, such as timings."""

    variables: set[str] = field(default_factory=set)
    logs: set[str] = field(default_factory=set)
    generators: set[str] = field(default_factory=set)
    """Global ones that are neither seeded nor drawn from, as numpy's often is after `torch.manual_seed`."""


def noise(first: Trace, second: Trace) -> Noise:
    """What two fresh runs disagree on."""
    variables = set()
    for number in first.updates.keys() & second.updates.keys():
        for kind in ("other state", "variables"):
            one = first.updates[number].get(0, {}).get(kind, {})
            two = second.updates[number].get(0, {}).get(kind, {})
            variables |= {name for name in one if two.get(name) != one[name]}
    ones = _by_update_and_name(first.logs)
    twos = _by_update_and_name(second.logs)
    logs = {key[1] for key in ones | twos if ones.get(key) != twos.get(key)}
    idle = _idle_generators(second)
    unseeded = {name for name, states in _idle_generators(first).items() if idle.get(name, states) != states}
    return Noise(variables, logs, unseeded)


def _idle_generators(trace: Trace) -> dict[str, set[tuple[int, int]]]:
    """Those that have one state on each rank in all of a run's updates, with the ranks and those states."""
    states: dict[str, set[tuple[int, int]]] = {}
    for records in trace.updates.values():
        for rank, entry in records.items():
            for name, state in entry[Part.GENERATORS.value].items():
                states.setdefault(name, set()).add((rank, state))
    return {name: found for name, found in states.items() if len(found) == len(dict(found))}


@dataclass(frozen=True, slots=True)
class Comparison:
    """A run beside the reference."""

    reference: Trace
    other: Trace
    noise: Noise
    start: Moment | None = None
    """The save that `other` should have resumed from. None for a fresh run."""

    @property
    def is_resized(self) -> bool:
        """Whether the runs have other numbers of processes."""
        return self.other.processes != self.reference.processes

    def first_difference(self) -> Difference | None:
        """None if the runs agree."""
        reference = self.reference
        other = self.other
        unit = reference.unit
        first = 1 if self.start is None else self.start.update + 1
        if self.start is not None and not other.loaded and (other.updates or not other.crash):
            text = f"{unit} {first} differs in everything: the run began again instead of going on"
            return Difference(Part.NOT_LOADED, first, text)
        for number in sorted(number for number in reference.updates if number >= first):
            # A rank that crashes takes the others with it, perhaps before they have written the update.
            if number not in other.updates or (other.crash and len(other.updates[number]) < other.processes):
                break
            if part := self._differing_part(number):
                return Difference(part, number, f"{unit} {number} differs in {part.value}")
        return self._differing_end(max(other.last_update, first - 1)) or self._differing_log()

    def changed(self, number: int, kind: str) -> list[str]:
        """The variables of a kind that differ at an update, of those that training changes."""
        if 0 not in self.other.updates.get(number, {}) or 0 not in self.reference.updates.get(number, {}):
            return []
        expected = self.reference.updates[number][0][kind]
        found = self.other.updates[number][0][kind]

        def differs(name: str, values: dict[str, int]) -> bool:
            return name in values and values[name] != expected[name]

        names = [name for name in expected if differs(name, found) and name not in self.noise.variables]
        history = [records[0][kind] for records in self.reference.updates.values() if 0 in records] if names else []
        return [name for name in names if any(differs(name, values) for values in history)]

    def takes_more_batches(self, number: int) -> bool:
        """Whether the other run takes more batches for an update, as it does with those that were read ahead."""
        return len(_all_batches(self.other.updates[number])) > len(_all_batches(self.reference.updates[number]))

    def unrepeated_logs(self) -> list[str]:
        """The names that are logged after the save in the same body, and that the resumed run has left out."""
        if self.start is None:
            return []
        found = _by_update_and_name(self.other.logs)
        rest = [call for call in self.reference.logs[self.start.logs :] if call.body == self.start.body]
        return sorted({name for update, name in _by_update_and_name(rest) if (update, name) not in found})

    def _differing_part(self, number: int) -> Part | None:
        expected = self.reference.updates[number]
        found = self.other.updates[number]
        has_same_batches = _all_batches(expected) == _all_batches(found)
        if not (has_same_batches or self._is_same_data_at_other_times(number)):
            return Part.DATA
        # After a resize, only the main rank has a counterpart.
        ranks = [0] if self.is_resized else expected.keys() | found.keys()
        for part in (Part.GENERATORS, Part.RATE, Part.WEIGHTS):
            if any(self._value(expected, rank, part) != self._value(found, rank, part) for rank in ranks):
                return part if has_same_batches or self._has_read_as_far(number) else Part.DATA
        # Without training, no weights would show that a batch came twice.
        if not (self.reference.trains or has_same_batches or self._has_read_as_far(number)):
            return Part.DATA
        return Part.STATE if not self.is_resized and self.changed(number, "other state") else None

    def _value(self, records: UpdateRecords, rank: int, part: Part) -> object:
        value = records.get(rank, {}).get(part.value)
        if part is Part.GENERATORS and value is not None:
            return {name: state for name, state in value.items() if name not in self.noise.generators}
        return value

    def _has_read_as_far(self, number: int) -> bool:
        """Whether both runs stand at the same batch of each loader that the update has read."""
        if self.is_resized:
            return True
        expected = _streams(self.reference, number)
        found = _streams(self.other, number)
        read = {
            (rank, batch.loader)
            for trace in (self.reference, self.other)
            for rank, entry in trace.updates[number].items()
            for batch in entry["data"]
        }
        return all(
            key in expected and key in found and _goes_alike(expected[key][-1:], found[key][-1:]) for key in read
        )

    def has_shifted_batches(self, number: int) -> bool:
        """Whether this update got batches that the reference had a few updates earlier or later."""
        near = [self.reference.updates.get(number + shift, {}) for shift in (-2, -1, 1, 2)]
        theirs = {batch for records in near for batch in _all_batches(records)}
        return not theirs.isdisjoint(_all_batches(self.other.updates.get(number, {})))

    def _is_same_data_at_other_times(self, number: int) -> bool:
        """A loop that reads ahead takes some batches again after a resume, and one inside a window has had some."""
        expected = _all_batches(self.reference.updates[number])
        batches = _all_batches(self.other.updates[number])
        # Other values at the same places may equal an earlier epoch's, and so pass for batches that were read ahead.
        if [place for place, _ in expected] == [place for place, _ in batches]:
            return False
        if self.is_resized:
            return self.start is not None and number == self.start.update + 1 and set(expected) <= set(batches)
        streams = _streams(self.reference, self.reference.last_update)
        for key, found in _streams(self.other, number).items():
            stream = streams.get(key, [])
            taken = 0 if self.start is None else sum(batch.number <= self.start.batches for batch in stream)
            # Another rank may have taken more batches than the main one.
            latest = taken if key[0] == 0 or self.start is None else self._taken_up_to_next_update(key)
            starts = range(max(taken - _LONGEST_READ_AHEAD, 0), min(max(latest, taken) + 1, len(stream)))
            if not any(_goes_alike(stream[start:], found) for start in starts):
                return False
        return True

    def _taken_up_to_next_update(self, key: tuple[int, int]) -> int:
        assert self.start is not None
        return len(_streams(self.reference, self.start.update + self.start.in_window).get(key, []))

    def _differing_end(self, reached: int) -> Difference | None:
        unit = self.reference.unit
        last = self.reference.last_update
        if (crash := self.other.crash) is not None:
            at = f" at {crash.line}" if crash.line else ""
            return Difference(Part.CRASH, reached, f"the run crashes{at} with {str(crash).rstrip('.')}")
        if self.other.was_stopped and not self.reference.was_stopped:
            return Difference(Part.COUNT, last, f"the run goes on after {unit} {last}, where the first one ended")
        if reached < last or (self.reference.was_stopped and not self.other.was_stopped):
            return Difference(Part.COUNT, reached, f"the run ends after {unit} {reached}, where the first one went on")
        return None

    def _differing_log(self) -> Difference | None:
        start = self.start
        if start is None or self.is_resized:
            return None
        # A resume does not run the rest of the body in which the script has saved.
        expected = _by_update_and_name([call for call in self.reference.logs[start.logs :] if call.body != start.body])
        found = _by_update_and_name(self.other.logs)
        for update, name in sorted(expected | found):
            wanted = expected.get((update, name), [])
            got = found.get((update, name), [])
            if update <= start.update:  # On its way back to the save, the script may log some things again.
                got = got[-len(wanted) :] if wanted else []
            if wanted != got and name not in self.noise.logs:
                after = f"{self.reference.unit} {update}"
                text = f"the script logs {_listed(got)} as {name!r} after {after}, where it logged {_listed(wanted)}"
                return Difference(Part.LOG, update, text)
        return None


def _all_batches(records: UpdateRecords) -> list[tuple[int, int]]:
    """Data counts whichever rank got it."""
    return sorted((batch.place, batch.digest) for entry in records.values() for batch in entry["data"])


def _streams(trace: Trace, last: int) -> dict[tuple[int, int], list[Batch]]:
    """By rank and loader: the batches up to an update, in the order in which they were taken."""
    streams: dict[tuple[int, int], list[Batch]] = {}
    for number in sorted(number for number in trace.updates if number <= last):
        for rank, entry in trace.updates[number].items():
            for batch in entry["data"]:
                streams.setdefault((rank, batch.loader), []).append(batch)
    return streams


def _goes_alike(first: list[Batch], second: list[Batch]) -> bool:
    """One run may have read further ahead than the other."""
    return all((one.place, one.digest) == (two.place, two.digest) for one, two in zip(first, second, strict=False))


def _by_update_and_name(calls: Collection[Logged]) -> dict[tuple[int, str], list[str]]:
    found: dict[tuple[int, str], list[str]] = {}
    for call in calls:
        for name, text in call.values.items():
            found.setdefault((call.update, name), []).append(text)
    return found


def _listed(texts: list[str]) -> str:
    return ", ".join(texts) or "nothing"
