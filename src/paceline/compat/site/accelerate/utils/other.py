"""Saving, unwrapping, and small helpers."""

from paceline.compat.machine import get_free_port, is_port_in_use
from paceline.compat.operations import (
    clean_state_dict_for_safetensors,
    convert_bytes,
    get_pretty_name,
    is_compiled_module,
    load,
    merge_dicts,
    recursive_getattr,
)
from paceline.compat.refusals import refused
from paceline.storage.export import save
from paceline.utils import extract_model_from_parallel, wait_for_everyone

compile_regions = refused("compile_regions")
