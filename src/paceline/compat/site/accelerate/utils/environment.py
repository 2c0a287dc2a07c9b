"""Reading and changing environment variables."""

from logging import getLogger

from paceline.compat.machine import (
    are_libraries_initialized,
    clear_environment,
    get_int_from_env,
    parse_choice_from_env,
    parse_flag_from_env,
    patch_environment,
    purge_accelerate_environment,
    str_to_bool,
)
from paceline.compat.refusals import refused, stand_ins

override_numa_affinity = refused("override_numa_affinity")
set_numa_affinity = refused("set_numa_affinity")

logger = getLogger(__name__)
globals().update(
    stand_ins(
        "CPUInformation check_cuda_fp8_capability check_cuda_p2p_ib_support convert_dict_to_env_variables "
        "get_cpu_distributed_information get_current_device_type get_driver_version get_gpu_info"
    )
)
