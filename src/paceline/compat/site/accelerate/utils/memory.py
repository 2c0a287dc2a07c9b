"""Freeing memory, and finding a batch size that fits."""

from paceline.compat.operations import clear_device_cache
from paceline.distributed.functions import find_executable_batch_size, release_memory, should_reduce_batch_size
