"""The names that scripts import from `accelerate.big_modeling`."""

from paceline.bigmodel.attach import attach_layerwise_casting_hooks
from paceline.bigmodel.dispatch import (
    cpu_offload,
    cpu_offload_with_hook,
    disk_offload,
    dispatch_model,
    load_checkpoint_and_dispatch,
)
from paceline.bigmodel.empty import init_empty_weights, init_on_device
from paceline.bigmodel.load_checkpoint import load_checkpoint_in_model

__all__ = [
    "attach_layerwise_casting_hooks",
    "cpu_offload",
    "cpu_offload_with_hook",
    "disk_offload",
    "dispatch_model",
    "init_empty_weights",
    "init_on_device",
    "load_checkpoint_and_dispatch",
    "load_checkpoint_in_model",
]
