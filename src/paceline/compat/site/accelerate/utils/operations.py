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
from paceline.compat.refusals import stand_ins
from paceline.compat.shapes import (
    TensorInformation,
    copy_tensor_to_devices,
    get_data_structure,
    get_shape,
    ignorant_find_batch_size,
    initialize_tensors,
    is_tensor_information,
    pad_input_tensors,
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


class CannotPadNestedTensorWarning(UserWarning):
    """For filters. Paceline never gives it."""


globals().update(
    stand_ins(
        "TENSOR_INT_TO_DTYPE TENSOR_TYPE_TO_INT chained_operation gather_tensor_shape is_torch_xpu_tensor "
        "verify_operation"
    )
)
