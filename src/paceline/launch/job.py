"""What to launch, and how it ended. Nothing here needs torch."""

import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from paceline.core.errors import PREEMPTED


@dataclass(frozen=True, slots=True)
class Job:
    """One machine's part of a job. Fields that have the name of one of the launcher's options have its meaning."""

    work: Sequence[str] | Callable[[], object]
    """A command to run, or a function to call in forked processes."""
    processes: int
    """On this machine."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """What the ranks get in addition to the launcher's environment."""
    starts_ranks: bool = False
    """`work` is mpirun. It gives the ranks their places, and takes SIGTERM as the order to kill them."""
    fewest_machines: int = 1
    most_machines: int = 1
    machine_rank: int | None = None
    address: str | None = None
    """Of machine 0."""
    port: int | None = None
    local_address: str | None = None
    """Where the other machines reach this one."""
    rdzv_backend: str = "static"
    rdzv_endpoint: str | None = None
    rdzv_id: str = "none"
    rdzv_conf: Mapping[str, str] = field(default_factory=dict)
    max_restarts: int = 0
    monitor_interval: float = 0.1
    grace_period: int = 300
    hang_limit: int = 0
    standby_imports: Sequence[str] | None = None
    """What the standby imports besides torch. With None there is no standby."""
    role: str = "default"
    tee: str = "0"
    log_dir: str | None = None
    line_prefix: str | None = None
    """The template of what goes before each line under `tee`."""

    @property
    def is_elastic(self) -> bool:
        """Whether the machines can meet more than once, which those with fixed ranks cannot."""
        wanted = self.rdzv_backend != "static" or self.max_restarts > 0 or self.fewest_machines < self.most_machines
        return self.most_machines > 1 and wanted


@dataclass(frozen=True, slots=True)
class Ending:
    """How one rank ended."""

    rank: int
    code: int
    """The exit code, or minus the number of the signal that ended it."""
    time: float
    """When it raised, or else when its exit was seen."""
    traceback: str = ""
    lost_peer: bool = False
    """It raised because its connection to another rank broke."""
    unrecorded: bool = False
    """It failed without having installed its `error_file`, so whether and what it raised is not known."""
    was_stopped: bool = False
    """The launcher ended it, because of another."""
    overdue: bool = False
    """The launcher killed it, at the end of the grace period."""
    hang: str = ""
    """How the job hung, if this rank or its launcher found that it did."""


@dataclass(frozen=True, slots=True)
class Verdict:
    """How one attempt ended, on all machines together."""

    endings: tuple[Ending, ...] = ()
    lost: str | None = None
    """The name of a machine that stopped answering."""
    leaving: int = 0
    """How many launchers were told to end."""
    regrouping: bool = False
    """The ranks were stopped to let another machine in."""

    @property
    def cause(self) -> Ending | None:
        """The failure that led to the others, if any rank failed."""
        return first_cause(self.endings)

    @property
    def code(self) -> int:
        """The launcher's exit code. A rank that a signal ended gives 128 plus its number, as in a shell."""
        if (cause := self.cause) is None or self._is_loss:
            return int(self.lost is not None)
        return cause.code if cause.code > 0 else 128 - cause.code

    @property
    def _is_loss(self) -> bool:
        """Whether a lost machine explains all that went wrong."""
        cause = self.cause
        return self.lost is not None and (cause is None or cause.lost_peer or cause.was_stopped)

    def summary(self, is_of_mpirun: bool = False) -> tuple[str, str]:
        """The traceback of the rank that failed first, if it has one, and a sentence on what happened."""
        cause = self.cause
        if self._is_loss:
            return "", f"the launcher on {self.lost} has stopped answering."
        if cause is None:
            return "", ""
        if cause.hang:
            return "", cause.hang
        if cause.overdue:
            return "", f"process {cause.rank} was killed, because it had not ended within the grace period."
        how = f"exited with code {cause.code}" if cause.code > 0 else f"was ended by {_signal_name(-cause.code)}"
        if is_of_mpirun:
            return "", f"mpirun {how}."
        sentence = f"process {cause.rank} {how}."
        if cause.lost_peer and (early := [ending.rank for ending in self.endings if ending.code == 0]):
            sentence += f" It was waiting for process {early[0]}, which reached its end without making that call."
        elif cause.unrecorded and cause.code == 1:  # That is Python's code for an uncaught exception.
            sentence += (
                " It had made no Accelerator or PartialState, so the launcher has no traceback. Look for the first "
                "error in the processes' own output."
            )
        return cause.traceback, sentence


def first_cause(endings: Iterable[Ending]) -> Ending | None:
    """The failure that led to the others. The order of the exits does not tell: a rank that raises exits slowly."""
    return min((ending for ending in endings if ending.code), key=_signs_of_innocence, default=None)


def _signs_of_innocence(ending: Ending) -> tuple[float, ...]:
    """What suggests that a rank only followed another, with the strongest sign first."""
    return (
        not ending.hang,
        ending.was_stopped and not ending.traceback,
        ending.lost_peer,
        ending.code in (-signal.SIGTERM, -signal.SIGINT),
        ending.code == PREEMPTED,
        ending.code not in (-signal.SIGKILL, -signal.SIGSEGV),
        ending.time,
        ending.rank,
    )


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
