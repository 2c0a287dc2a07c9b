"""What an accelerator knows of a model that `LocalSGD` trains.

A *round* is the steps from one average of the ranks' weights to the next. The accelerator holds it, and not the
`LocalSGD`, because a script resumes before it makes that, and may make a new one in each epoch.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.nn import Module, Parameter

from paceline.core import pickling
from paceline.core.errors import CheckpointWarning, warn
from paceline.distributed import objects
from paceline.distributed.process import Runtime
from paceline.loop import script
from paceline.loop.state import Loop
from paceline.training import wrappers

Moment = tuple[int, int | None, int | None]
"""Tells apart the places between which there was training, a new epoch or a new batch."""


@pickling.pickled(
    "steps", "was_apart", "is_cut_off", "work", "entry", "saved_at", "stepped_at", "steps_there", "to_repeat"
)
@dataclass
class Round:
    """One model's round."""

    steps: int = 0
    was_apart: bool = False
    """The ranks have loaded different weights."""
    is_cut_off: bool = False
    """The resumed script will not come to the end of the `with` block that this round was in."""
    work: int | None = None
    """Inside that block: the loop's count of work when the round began, or was resumed."""
    entry: tuple[int | None, int] | None = None
    """Inside that block: the turn of `epochs()` in which it began, and how many loops lie around it."""
    saved_at: Moment | None = None
    """Of the last save, if a resume from that skips the code after it."""
    stepped_at: Moment | None = None
    """Of the last step."""
    steps_there: int = 0
    """How many steps were made at that moment."""
    to_repeat: int = 0
    """The steps between the last pass and the save, which a resumed script comes through again."""

    def is_on_the_way(self, loop: Loop) -> bool:
        """Whether a resumed script is still passing through what it had done before the save."""
        replay = loop.course.replay
        return replay is not None and (not replay.is_through or self.to_repeat > 0)

    def count_step(self, loop: Loop) -> None:
        """The script calls `step`."""
        if self.is_on_the_way(loop):
            replay = loop.course.replay
            self.to_repeat -= replay is not None and replay.is_through
            return
        now = moment(loop)
        if now == self.saved_at != self.stepped_at:
            warn(
                "LocalSGD.step() comes after a save from which a resumed run would not come to it, and so would miss "
                "the step. Call it before saving.",
                CheckpointWarning,
            )
        self.steps_there = self.steps_there + 1 if now == self.stepped_at else 1
        self.stepped_at = now
        self.steps += 1

    def open(self, loop: Loop) -> None:
        """The script enters the block."""
        self.work = loop.work
        self.entry = loop.epochs.body, len(script.loops_around())

    def close(self) -> None:
        """The script leaves it."""
        self.work = self.entry = None

    def is_apart(self, loop: Loop) -> bool:
        """Whether this rank's weights may differ from the others'."""
        return self.was_apart or self.work not in (None, loop.work)

    def ends_with_epoch(self, loop: Loop) -> bool:
        """For a save after an epoch's pass: whether the block lies inside that epoch, and not around all epochs."""
        if self.entry is None:
            return False
        turn, loops = self.entry
        return turn is not None if loop.epochs.body is not None else loops >= len(script.loops_around())

    def finish(self, model: Module, loop: Loop, group: Runtime) -> None:
        """Average the weights, and begin the next round. Every rank calls this."""
        # A mean of equal values can round to another, and a resumed script may pass through a block once more.
        if any(objects.exchange(group, self.is_apart(loop))):
            _average(list(trained_parameters(model).values()), group)
        self.steps = 0
        self.was_apart = self.is_cut_off = False
        self.work = None if self.work is None else loop.work


def moment(loop: Loop) -> Moment:
    """Where the script is now."""
    iteration = loop.current_iteration()
    return loop.work, loop.epochs.body, None if iteration is None else iteration.delivered


def trained_parameters(model: Module) -> dict[str, Parameter]:
    """Those that are trained, or were when the model was prepared."""
    known = getattr(wrappers.ddp_of(model), "known_parameters", ())
    named = wrappers.bare(model).named_parameters()
    return {wrappers.plain_name(name): one for name, one in named if one.requires_grad or id(one) in known}


@torch.no_grad()
def _average(parameters: list[Parameter], group: Runtime) -> None:
    for parameter in parameters:
        total = parameter.to(torch.promote_types(parameter.dtype, torch.float32)).contiguous()
        dist.all_reduce(total, group=group.group_for(total))
        parameter.copy_(total / group.size)
