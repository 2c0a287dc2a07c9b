"""The settings of fp8 training and of quantized loading. They have Accelerate's names."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch.nn import Module

from paceline.config import environment
from paceline.config.options import KwargsHandler
from paceline.core import checks
from paceline.core.errors import ConfigurationError
from paceline.core.pickling import pickled_with_added

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@pickled_with_added("config", "module_filter_func", "pad_inner_dim", "enable_fsdp_float8_all_gather")
@dataclass
class AORecipeKwargs(KwargsHandler):
    """How `mixed_precision="fp8"` uses torchao. Pass it among the `kwargs_handlers` of an `Accelerator`.

    Args:
        config: torchao's `Float8LinearConfig`. By default each tensor has one scale. Where the device has no fp8
            arithmetic, as on the CPU, that is emulated.
        module_filter_func: Given a `Linear` layer and its name, it says whether to convert it. By default those are
            all but the first and the last whose sizes are multiples of 16. No subclass of `Linear` is converted.
        pad_inner_dim: Without a `config`: pad matrices to the sizes that the kernels need. By default the launcher's
            setting, or else true.
        enable_fsdp_float8_all_gather: It has no effect, and neither has the config's: FSDP gathers weights in bf16.

    Raises:
        ConfigurationError: A field has a value that is not valid.
    """

    config: Any = None
    module_filter_func: Callable[[Module, str], bool] | None = None
    pad_inner_dim: bool | None = None
    enable_fsdp_float8_all_gather: bool | None = None

    def __post_init__(self) -> None:
        if not (self.config is None or hasattr(self.config, "emulate")):
            raise ConfigurationError(f"config must be a Float8LinearConfig, but is a {type(self.config).__name__}.")
        if not (self.module_filter_func is None or callable(self.module_filter_func)):
            raise ConfigurationError("module_filter_func must be a function of a module and its name.")
        if self.pad_inner_dim is None:
            self.pad_inner_dim = environment.switch(environment.FP8_PAD_INNER_DIM, default=True)
        self.pad_inner_dim = checks.flag("pad_inner_dim", self.pad_inner_dim)


@pickled_with_added(
    "load_in_8bit",
    "llm_int8_threshold",
    "load_in_4bit",
    "bnb_4bit_quant_type",
    "bnb_4bit_use_double_quant",
    "bnb_4bit_compute_dtype",
    "torch_dtype",
    "skip_modules",
    "keep_in_fp32_modules",
)
@dataclass
class BnbQuantizationConfig:
    """How `load_and_quantize_model` quantizes a model with bitsandbytes.

    A type is a `torch.dtype`, or `"fp32"`, `"fp16"` or `"bf16"`. A module goes by its name, or by some neighbouring
    parts of that, such as `"mlp"` or `"layers.0"`.

    Args:
        load_in_8bit: Store linear layers in 8 bits. Set this or `load_in_4bit`.
        llm_int8_threshold: In 8 bits: the size from which an input is an outlier, and is multiplied in fp16.
        load_in_4bit: Store linear layers in 4 bits.
        bnb_4bit_quant_type: `"fp4"` or `"nf4"`.
        bnb_4bit_use_double_quant: Quantize the scales too.
        bnb_4bit_compute_dtype: The type in which 4-bit layers compute.
        torch_dtype: The type of all other weights. By default that one, or fp16 with 8 bits.
        skip_modules: Modules that are not quantized. By default those with tied weights, and the model's last child.
        keep_in_fp32_modules: Modules that are not quantized, and are in fp32.

    Raises:
        ConfigurationError: A field has a value that is not valid, or not just one of the two widths is chosen.
    """

    load_in_8bit: bool = False
    llm_int8_threshold: float = 6.0
    load_in_4bit: bool = False
    bnb_4bit_quant_type: str = "fp4"
    bnb_4bit_use_double_quant: bool = False
    bnb_4bit_compute_dtype: Any = "fp16"
    torch_dtype: Any = None
    skip_modules: list[str] | None = None
    keep_in_fp32_modules: list[str] | None = None

    def __post_init__(self) -> None:
        if checks.flag("load_in_8bit", self.load_in_8bit) == checks.flag("load_in_4bit", self.load_in_4bit):
            raise ConfigurationError("Set one of load_in_8bit and load_in_4bit to True, and not both.")
        if not (isinstance(self.llm_int8_threshold, Real) and self.llm_int8_threshold >= 0):
            raise ConfigurationError(f"llm_int8_threshold={self.llm_int8_threshold!r} is not valid. Use 0 or more.")
        self.bnb_4bit_quant_type = checks.choice("bnb_4bit_quant_type", self.bnb_4bit_quant_type, ("fp4", "nf4"))
        checks.flag("bnb_4bit_use_double_quant", self.bnb_4bit_use_double_quant)
        self.bnb_4bit_compute_dtype = _dtype("bnb_4bit_compute_dtype", self.bnb_4bit_compute_dtype)
        default = self.bnb_4bit_compute_dtype if self.load_in_4bit else torch.float16
        self.torch_dtype = _dtype("torch_dtype", self.torch_dtype or default)
        for field in ("skip_modules", "keep_in_fp32_modules"):
            names = getattr(self, field) or []
            if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
                raise ConfigurationError(f"{field}={names!r} is not valid. Use a list of names.")


def _dtype(name: str, given: Any) -> torch.dtype:
    return given if given in _DTYPES.values() else _DTYPES[checks.choice(name, given, _DTYPES)]
