"""What Paceline raises and warns with."""

import warnings

PREEMPTED = 75
"""The exit code after `checkpoint()` has saved on a signal: EX_TEMPFAIL, which asks for the job to be run again."""


class PacelineError(Exception):
    """The root of Paceline's errors."""


class ConfigurationError(PacelineError, ValueError):
    """An argument is invalid, or does not fit the others."""


class UnsupportedError(ConfigurationError, NotImplementedError):
    """An option exists in Accelerate, but Paceline does not implement it."""


class DataError(PacelineError, RuntimeError):
    """Batches or metrics cannot be delivered exactly."""


class CheckpointError(PacelineError, RuntimeError):
    """A checkpoint cannot be written or read."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's file is missing, cut or changed."""


class ResumeError(CheckpointError, ValueError):
    """A whole checkpoint or loader state does not fit the run that loads it."""


class PacelineWarning(UserWarning):
    """The run goes on, but not exactly as its author may expect."""


def warn(message: str) -> None:
    # One location for all, so that Python's default filter shows each text once, whichever call led here.
    warnings.warn(message, PacelineWarning, stacklevel=1)
