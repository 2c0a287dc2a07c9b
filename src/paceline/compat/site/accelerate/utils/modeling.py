"""Sizes, device maps and tied weights of models."""

from paceline.bigmodel.align import get_state_dict_offloaded_model
from paceline.bigmodel.device_map import clean_device_map
from paceline.compat.machine import is_peft_model
from paceline.compat.operations import get_grad_scaler, get_mixed_precision_context_manager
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
