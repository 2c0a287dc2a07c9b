"""Accelerate's wrapper for a launched function, which Paceline refuses."""

from paceline.compat.refusals import Refused, stand_ins


class PrepareForLaunch(Refused): ...


globals().update(
    stand_ins(
        "env_var_path_add prepare_deepspeed_cmd_env prepare_extend_env_parallelism_config prepare_multi_gpu_env "
        "prepare_sagemager_args_inputs prepare_simple_launcher_cmd_env prepare_tpu setup_fp8_env"
    )
)
