"""The names of `paceline`. It imports this on first use, so that the command line starts without torch.

`name as name` tells type checkers that a name is public.
"""

import typing as _typing

from paceline.accelerator import Accelerator as Accelerator
from paceline.bigmodel.dispatch import (
    cpu_offload as cpu_offload,
    cpu_offload_with_hook as cpu_offload_with_hook,
    disk_offload as disk_offload,
    dispatch_model as dispatch_model,
    load_checkpoint_and_dispatch as load_checkpoint_and_dispatch,
)
from paceline.bigmodel.empty import init_empty_weights as init_empty_weights, init_on_device as init_on_device
from paceline.core.errors import (
    CheckpointError as CheckpointError,
    CheckpointWarning as CheckpointWarning,
    ConfigurationError as ConfigurationError,
    ConfigurationWarning as ConfigurationWarning,
    DamagedCheckpointError as DamagedCheckpointError,
    DataError as DataError,
    DataWarning as DataWarning,
    PacelineError as PacelineError,
    PacelineWarning as PacelineWarning,
    ReplicaError as ReplicaError,
    ResumeError as ResumeError,
    ResumeWarning as ResumeWarning,
    TrackingWarning as TrackingWarning,
    TrainingWarning as TrainingWarning,
    UnsupportedError as UnsupportedError,
)
from paceline.data.skip import skip_first_batches as skip_first_batches
from paceline.distributed.partial_state import PartialState as PartialState
from paceline.launchers import debug_launcher as debug_launcher, notebook_launcher as notebook_launcher
from paceline.local_sgd import LocalSGD as LocalSGD
from paceline.logging import get_logger as get_logger
from paceline.utils import *  # noqa: F403

if not _typing.TYPE_CHECKING:  # Type checkers cannot follow this, and would find no name.
    __all__ = [name for name in dir() if not name.startswith("_")]
