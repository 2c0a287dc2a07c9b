"""What a checkpoint of one mark would lack of the ranks that are absent, and whether it may be saved without that."""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline.checkpoint.failure.marks import Contents, Marks
from paceline.checkpoint.failure.own_state import Bequest, Bequests, digest_of_part, has_objects
from paceline.checkpoint.failure.roll_call import Decision, named, no_replica_of
from paceline.checkpoint.run_state import RunState
from paceline.storage.codec import Encoded

_IN_BODY = "The code after checkpoint() in that update's turn of the loop had not ended, and does not run again."


@dataclass(frozen=True)
class Losses:
    """Of one decision."""

    run: RunState
    marks: Marks
    decision: Decision
    bequests: dict[int, Bequest]
    """Of those absent ranks that have left one."""

    @staticmethod
    def of(run: RunState, marks: Marks, bequests: Bequests, decision: Decision) -> "Losses":
        """Look in the store for what the absent ranks have left."""
        found = {rank: bequests.find(rank, decision.serial) for rank in decision.absent}
        return Losses(run, marks, decision, {rank: one for rank, one in found.items() if one is not None})

    @property
    def borrowing(self) -> list[int]:
        """The ranks that get a replica's part `process`."""
        return [rank for rank in self.decision.absent if rank not in self.bequests or not self.bequests[rank].process]

    @property
    def reseeded(self) -> list[int]:
        """Those whose generators are lost. Under `reproducible`, no rank has draws of its own."""
        return [] if self._is_reproducible else self.borrowing

    @property
    def lacks_trackers(self) -> bool:
        """Whether the main rank has taken its place in the trackers' runs with it."""
        return 0 in self.decision.absent and 0 not in self.bequests and bool(self.run.trackers.chosen)

    def objection(self) -> tuple[str, bool]:
        """As `roll_call.Objection` has it."""
        if cause := self._why_impossible():
            return cause, True
        if self.lacks_trackers:
            return "the main process may not have logged the update", False
        if self.borrowing and self.marks.findings.script_differs and self._is_reproducible:
            return "the script's own state is lost", False
        if self._lacks_main_script:
            return "the main process may have changed the script's state", False
        if self.decision.is_in_body:
            return "the loop's body has not ended", False
        return "", False

    def sentence(self, contents: Contents, own_things: Sequence[str]) -> str:
        """Says what is lost, if anything is. `own_things` are those in a part `process` that always differ."""
        said = _said(named(self.decision.absent), self._lost_things(contents, own_things))
        return f"{said} {_IN_BODY}".lstrip() if self.decision.is_in_body else said

    def _lost_things(self, contents: Contents, own_things: Sequence[str]) -> list[str]:
        own = contents.snapshot.own
        left = [self.bequests[rank].parts if rank in self.bequests else {} for rank in self.decision.absent]
        lacking = {part for part in own if not all(part in parts for parts in left)}
        script_differs = any(
            [self.decision.script_differs, self.marks.findings.script_differs, self._lacks_main_script]
        )
        conditions = {
            "random generators": self.reseeded,
            "model's buffers": "replica" in lacking and self.marks.has_buffers and not self._is_reproducible,
            "variables": script_differs and self.borrowing and contents.process.get("variables"),
            "registered objects": self._large_part_differs(own) or (script_differs and has_objects(own, lacking)),
            "place in the trackers' runs": self.lacks_trackers,
        } | dict.fromkeys(own_things, self.borrowing)
        return [thing for thing, is_lost in conditions.items() if is_lost]

    def _large_part_differs(self, own: dict[str, Encoded]) -> bool:
        digests = [pair for bequest in self.bequests.values() for pair in bequest.left_out.items()]
        return any(name not in own or digest != digest_of_part(own[name]) for name, digest in digests)

    @property
    def _lacks_main_script(self) -> bool:
        return 0 in self.borrowing and self.marks.findings.script_has_state

    @property
    def _is_reproducible(self) -> bool:
        return self.run.engine.settings.reproducible

    def _why_impossible(self) -> str:
        findings = self.marks.findings
        absent = self.decision.absent
        is_alone = self.run.engine.topology.world.size - len(absent) == 1
        if absent and (findings.training_differs or (is_alone and not findings.has_compared)):
            return no_replica_of(absent)
        if self.decision.is_machine_lost:
            return "save_on_each_node needs a survivor on each machine"
        needed = self.marks.newest.positions_needed if self.marks.newest else "all"
        unknown = [rank for rank in self.borrowing if needed == "all" or (needed == "main" and rank == 0)]
        return f"the place of {named(unknown)} in the data is not known" if unknown else ""


def _said(who: str, things: list[str]) -> str:
    if not things:
        return ""
    listed = " and ".join(filter(None, [", ".join(things[:-1]), things[-1]]))
    return f"Lost with {who}: its {listed}. The weights, the optimizer and the data position are exact."
