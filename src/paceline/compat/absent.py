"""The modules behind Accelerate's own command line and tests. They can be imported, and their names are refused."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from paceline.compat import machine
from paceline.compat.refusals import stand_ins

_REFUSED = {
    "commands.config.cluster": ("get_cluster_input"),
    "commands.config.config": ("config_command config_command_parser description= get_user_input main"),
    "commands.config.config_utils": ("DYNAMO_BACKENDS SubcommandHelpFormatter"),
    "commands.config.sagemaker": ("get_sagemaker_input"),
    "commands.config.update": ("description= update_command_parser update_config update_config_command"),
    "commands.env": ("env_command env_command_parser main"),
    "commands.estimate": (
        "add_timm_hub_prefix check_has_model create_ascii_table create_empty_model estimate_command "
        "estimate_command_parser estimate_training_usage gather_data main verify_on_hub"
    ),
    "commands.menu": ("BulletMenu"),
    "commands.menu.cursor": ("CursorInfo hide hide_cursor show_cursor"),
    "commands.menu.helpers": (
        "CURSOR_TO_CHAR Direction clear_line forceWrite linebreak move_cursor reset_cursor writeColor"
    ),
    "commands.menu.input": ("KeyHandler mark mark_multiple register"),
    "commands.menu.keymap": ("ARROW_KEY_FLAG KEYMAP WIN_CH_BUFFER WIN_KEYMAP get_character get_raw_chars"),
    "commands.menu.selection_menu": ("BulletMenu in_colab="),
    "commands.merge": ("description= main merge_command merge_command_parser"),
    "commands.test": ("main test_command test_command_parser"),
    "commands.to_fsdp2": (
        "ARGUMENT_KEY_MAPPING ARGUMENT_VALUE_MAPPING ConversionStatus convert_config_to_fsdp2 load_config logger= "
        "to_fsdp2_command to_fsdp2_command_parser"
    ),
    "commands.tpu": ("main tpu_command_launcher tpu_command_parser"),
    "commands.utils": ("CustomArgumentGroup CustomArgumentParser"),
    "test_utils": (
        "DEFAULT_LAUNCH_COMMAND RegressionDataset RegressionModel are_the_same_tensors assert_exception "
        "capture_call_output device_count= execute_subprocess_async get_launch_command get_torch_dist_unique_port "
        "memory_allocated_func= path_in_accelerate_package pytest_xdist_worker_id require_bnb require_cpu "
        "require_cuda require_cuda_or_hpu require_cuda_or_xpu require_fp16 require_fp8 require_huggingface_suite "
        "require_mlu require_mps require_multi_device require_multi_gpu require_multi_gpu_or_xpu require_multi_xpu "
        "require_musa require_non_cpu require_non_hpu require_non_torch_xla require_non_xpu require_npu require_sdaa "
        "require_single_device require_single_gpu require_single_xpu require_torch_min_version require_torchao "
        "require_torchvision require_tpu require_transformer_engine require_transformer_engine_mxfp8 require_xpu "
        "run_first skip slow test_ops= test_script= test_sync= torch_device="
    ),
    "test_utils.examples": ("clean_lines compare_against_test get_function_contents_by_name"),
    "test_utils.testing": (
        "AccelerateTestCase DEFAULT_LAUNCH_COMMAND MockingTestCase SubprocessCallException TempDirTestCase "
        "are_the_same_tensors assert_exception capture_call_output execute_subprocess_async get_launch_command "
        "get_torch_dist_unique_port parse_flag_from_env path_in_accelerate_package pytest_xdist_worker_id require_aim "
        "require_bnb require_clearml require_comet_ml require_cpu require_cuda require_cuda_or_hpu "
        "require_cuda_or_xpu require_datasets require_deepspeed require_dvclive require_fp16 require_fp8 "
        "require_huggingface_suite require_import_timer require_matplotlib require_mlflow require_mlu require_mps "
        "require_multi_device require_multi_gpu require_multi_gpu_or_xpu require_multi_xpu require_musa "
        "require_neuron require_non_cpu require_non_hpu require_non_torch_xla require_non_xpu require_npu "
        "require_pandas require_peft require_schedulefree require_sdaa require_single_device require_single_gpu "
        "require_single_xpu require_swanlab require_tensorboard require_timm require_torch_min_version "
        "require_torchao require_torchdata_stateful_dataloader require_torchvision require_tp require_tpu "
        "require_trackers require_trackio require_transformer_engine require_transformer_engine_mxfp8 "
        "require_transformers require_triton require_wandb require_xpu run_command run_first skip slow"
    ),
    "test_utils.training": (
        "RegressionDataset RegressionModel mocked_dataloaders mocked_dataloaders_for_autoregressive_models"
    ),
}
_WORKING = {"test_utils.testing": {"get_backend": machine.get_backend}}  # transformers' examples use it.


def install() -> None:
    """Make these modules importable."""
    sys.meta_path.append(_Finder())


class _Finder:
    """An entry for the end of `sys.meta_path`, where it is asked only for what has no file."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Claim one of these modules. Each is a package, since some have others inside them."""
        package, _, rest = name.partition(".")
        return ModuleSpec(name, self, is_package=True) if package == "accelerate" and rest in _REFUSED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave that to Python."""

    def exec_module(self, module: ModuleType) -> None:
        """Put the names into it."""
        name = module.__name__.partition(".")[2]
        vars(module).update(stand_ins(_REFUSED[name]), **_WORKING.get(name, {}))
