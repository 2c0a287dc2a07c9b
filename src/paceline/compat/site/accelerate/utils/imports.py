"""Which devices and packages are available."""

import torch

from paceline.compat.machine import (
    get_distributed_backend,
    get_torch_accelerator_backend,
    has_device,
    has_package,
    is_bf16_available,
    never,
)
from paceline.compat.refusals import stand_ins

is_cuda_available = has_device("cuda")
is_hpu_available = has_device("hpu")
is_mlu_available = has_device("mlu")
is_mps_available = has_device("mps")
is_musa_available = has_device("musa")
is_npu_available = has_device("npu")
is_sdaa_available = has_device("sdaa")
is_xpu_available = has_device("xpu")
is_neuron_available = has_device("neuron")
is_torch_distributed_available = torch.distributed.is_available
is_xccl_available = torch.distributed.is_xccl_available
is_amdsmi_available = has_package("amdsmi")
is_boto3_available = has_package("boto3")
is_import_timer_available = has_package("import_timer")
is_pynvml_available = has_package("pynvml")
is_datasets_available = has_package("datasets")
is_matplotlib_available = has_package("matplotlib")
is_mlflow_available = has_package("mlflow")
is_numpy_available = has_package("numpy")
is_pandas_available = has_package("pandas")
is_peft_available = has_package("peft")
is_pytest_available = has_package("pytest")
is_rich_available = has_package("rich")
is_schedulefree_available = has_package("schedulefree")
is_tensorboard_available = has_package("tensorboard")
is_timm_available = has_package("timm")
is_torchdata_available = has_package("torchdata")
is_torchvision_available = has_package("torchvision")
is_tqdm_available = has_package("tqdm")
is_transformers_available = has_package("transformers")
is_triton_available = has_package("triton")
is_wandb_available = has_package("wandb")
is_bnb_available = has_package("bitsandbytes")
is_4bit_bnb_available = is_bnb_available
is_8bit_bnb_available = is_bnb_available
is_torchao_available = has_package("torchao")
is_fp8_available = is_torchao_available
is_torchdata_stateful_dataloader_available = is_torchdata_available
is_fp16_available = has_package("torch")

# Paceline does not implement these, so a client must not choose one because it is installed.
is_aim_available = never
is_clearml_available = never
is_comet_ml_available = never
is_deepspeed_available = never
is_dvclive_available = never
is_lomo_available = never
is_megatron_lm_available = never
is_sagemaker_available = never
is_swanlab_available = never
is_torch_xla_available = never
is_trackio_available = never
is_transformer_engine_available = never

is_transformer_engine_mxfp8_available = never
is_bitsandbytes_multi_backend_available = never
is_habana_gaudi1 = never
USE_TORCH_XLA = False


def is_rocm_available():
    return torch.version.hip is not None and torch.cuda.is_available()


globals().update(stand_ins("deepspeed_required torchao_required"))
