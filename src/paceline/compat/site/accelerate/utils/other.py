"""Saving, unwrapping, and small helpers."""

from logging import getLogger

from paceline.compat.machine import get_free_port, is_port_in_use
from paceline.compat.modules import (
    get_module_children_bottom_up,
    has_compiled_regions,
    has_repeated_blocks,
    is_repeated_blocks,
    model_has_dtensor,
)
from paceline.compat.operations import (
    clean_state_dict_for_safetensors,
    convert_bytes,
    get_pretty_name,
    is_compiled_module,
    load,
    merge_dicts,
    recursive_getattr,
)
from paceline.compat.refusals import refused, stand_ins
from paceline.storage.export import save
from paceline.training.regions import compile_regions
from paceline.utils import extract_model_from_parallel, wait_for_everyone

logger = getLogger(__name__)
globals().update(
    stand_ins(
        "TORCH_SAFE_GLOBALS check_os_kernel compile_regions_deepspeed compile_regions_fsdp2 get_model_tp_size np_core="
    )
)
