"""Sizes, device maps and tied weights of models."""

from logging import getLogger

from accelerate.utils.constants import WEIGHTS_INDEX_NAME
from paceline.bigmodel.align import get_state_dict_offloaded_model
from paceline.bigmodel.device_map import clean_device_map
from paceline.bigmodel.tensors import normalize_device
from paceline.compat.machine import is_peft_model
from paceline.compat.modules import (
    check_device_same,
    compute_module_total_buffer_size,
    get_non_persistent_buffers,
    get_state_dict_from_offload,
)
from paceline.compat.operations import get_grad_scaler, get_mixed_precision_context_manager
from paceline.compat.refusals import stand_ins
from paceline.utils import (
    align_module_device,
    calculate_maximum_sizes,
    check_device_map,
    check_tied_parameters_in_config,
    check_tied_parameters_on_same_device,
    compute_module_sizes,
    convert_file_size_to_int,
    dtype_byte_size,
    find_tied_parameters,
    get_balanced_memory,
    get_max_layer_size,
    get_max_memory,
    has_offloaded_params,
    id_tensor_storage,
    infer_auto_device_map,
    load_checkpoint_in_model,
    load_offloaded_weights,
    load_state_dict,
    named_module_tensors,
    retie_parameters,
    set_module_tensor_to_device,
)

logger = getLogger(__name__)
globals().update(stand_ins("fallback_allocate get_accelerator_free_memory get_module_leaves get_module_size_with_ties"))
