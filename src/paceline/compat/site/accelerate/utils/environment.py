"""Reading and changing environment variables."""

from paceline.compat.machine import (
    clear_environment,
    get_int_from_env,
    parse_choice_from_env,
    parse_flag_from_env,
    patch_environment,
    purge_accelerate_environment,
    str_to_bool,
)
from paceline.compat.refusals import refused

override_numa_affinity = refused("override_numa_affinity")
set_numa_affinity = refused("set_numa_affinity")
