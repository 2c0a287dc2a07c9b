"""What to launch, and how it ended. Nothing here needs torch."""

import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from paceline.core.errors import PREEMPTED


@dataclass(frozen=True, slots=True)
class Job:
    """One machine's part of a job."""

    work: Sequence[str] | Callable[[], object]
    """A command to run, or a function to call in forked processes."""
    processes: int
    variables: Mapping[str, str] = field(default_factory=dict)
    fewest_machines: int = 1
    most_machines: int = 1
    machine_rank: int | None = None
    address: str | None = None
    port: int | None = None
    local_address: str | None = None
    rdzv_backend: str = "static"
    rdzv_endpoint: str | None = None
    rdzv_id: str = "none"
    rdzv_conf: Mapping[str, str] = field(default_factory=dict)
    max_restarts: int = 0
    monitor_interval: float = 0.1
    grace_period: int = 300
    role: str = "default"
    tee: str = "0"
    log_dir: str | None = None
    line_prefix: str | None = None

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
    time: float
    traceback: str = ""
    lost_peer: bool = False
    was_stopped: bool = False
    """The launcher ended it, because of another."""
    overdue: bool = False
    """The launcher killed it, at the end of the grace period."""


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
        return first_cause(self.endings)

    @property
    def code(self) -> int:
        """As a shell would give it."""
        if (cause := self.cause) is None or self._is_loss:
            return int(self.lost is not None)
        return cause.code if cause.code > 0 else 128 - cause.code

    @property
    def _is_loss(self) -> bool:
        cause = self.cause
        return self.lost is not None and (cause is None or cause.lost_peer or cause.was_stopped)

    def account(self) -> tuple[str, str]:
        """The traceback of the rank that failed first, if it has one, and a sentence on what happened."""
        cause = self.cause
        if self._is_loss:
            return "", f"the launcher on {self.lost} has stopped answering."
        if cause is None:
            return "", ""
        if cause.overdue:
            return "", f"process {cause.rank} was killed, because it had not ended within the grace period."
        how = f"exited with code {cause.code}" if cause.code > 0 else f"was ended by {_signal_name(-cause.code)}"
        sentence = f"process {cause.rank} {how}."
        if cause.lost_peer and (early := [it.rank for it in self.endings if it.code == 0]):
            sentence += f" It was waiting for process {early[0]}, which reached its end without making that call."
        return cause.traceback, sentence


def first_cause(endings: Iterable[Ending]) -> Ending | None:
    """The failure that led to the others. The order of the exits does not tell: a rank that raises exits slowly."""
    return min(
        (ending for ending in endings if ending.code),
        key=lambda it: (
            it.was_stopped and not it.traceback,
            it.lost_peer,
            it.code in (-signal.SIGTERM, -signal.SIGINT),
            it.code == PREEMPTED,
            it.code not in (-signal.SIGKILL, -signal.SIGSEGV),
            it.time,
            it.rank,
        ),
        default=None,
    )


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
