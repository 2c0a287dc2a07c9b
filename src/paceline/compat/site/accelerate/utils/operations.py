"""Collectives, and other operations on nested tensors."""

from paceline import DataError
from paceline.compat.operations import (
    ConvertOutputsToFp32,
    GatheredParameters,
    concatenate,
    convert_outputs_to_fp32,
    find_batch_size,
    honor_type,
    is_namedtuple,
    is_torch_tensor,
    listify,
    recursively_apply,
    slice_tensors,
)
from paceline.training.precision import convert_to_fp32
from paceline.utils import (
    broadcast,
    broadcast_object_list,
    find_device,
    gather,
    gather_object,
    pad_across_processes,
    reduce,
    send_to_device,
)

DistributedOperationException = DataError
