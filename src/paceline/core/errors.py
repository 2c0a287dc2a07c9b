"""What Paceline raises and warns with."""

import warnings
import weakref
from collections.abc import Callable

from paceline.core import call_site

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


class ReplicaError(PacelineError, RuntimeError):
    """The ranks' copies of a trained model are no longer equal."""


class CheckpointError(PacelineError, RuntimeError):
    """A checkpoint cannot be written or read."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's file is missing, cut or changed."""


class ResumeError(CheckpointError, ValueError):
    """An intact checkpoint or loader state does not fit the run that loads it."""


class PacelineWarning(UserWarning):
    """The root of Paceline's warnings: the run goes on, but not exactly as its author may expect."""


class ConfigurationWarning(PacelineWarning):
    """A setting has no effect, or not the one that it suggests."""


class DataWarning(PacelineWarning):
    """Samples may be lost or repeated, in batches or in metrics."""


class TrainingWarning(PacelineWarning):
    """Gradients or updates may not be the ones that the script means."""


class CheckpointWarning(PacelineWarning):
    """A save lacks something, or has met a file that it did not expect."""


class ResumeWarning(PacelineWarning):
    """A resumed run may differ from the one that was not interrupted."""


class TrackingWarning(PacelineWarning):
    """Logged values may not reach a tracker."""


listeners: "weakref.WeakSet[Callable[[str, type[PacelineWarning]], None]]" = weakref.WeakSet()
"""They hear of each warning, also of one that a filter hides. `paceline verify` has one."""


def warn(message: str, category: type[PacelineWarning]) -> None:
    """Warn at the line of the user's script that led here. By default Python shows each text once for each line."""
    for listener in listeners:
        listener(message, category)
    site = call_site.find()
    module = str(site.module_globals.get("__name__"))
    already_shown = site.module_globals.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, site.file, site.line, module, already_shown)
