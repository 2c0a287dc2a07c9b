"""What the values of a DeepSpeed config mean in Paceline's own settings. These are pure functions."""

from dataclasses import dataclass
from typing import Any

from paceline.config.deepspeed import keys
from paceline.config.deepspeed.keys import Values
from paceline.config.deepspeed.plugin import HfDeepSpeedConfig
from paceline.config.deepspeed.values import AUTO
from paceline.config.fsdp import FullyShardedDataParallelPlugin
from paceline.core import pickling
from paceline.core.errors import ConfigurationError

_DEFAULT_CLIPPING = 1.0
"""Accelerate's for `"auto"`, and DeepSpeed's for a config without the key."""


@pickling.pickled("stage", "offloads", "precision", "loss_scale", "skips_overflows")
@dataclass(frozen=True, slots=True)
class Translation:
    """What a config decides as the accelerator is made."""

    stage: int
    offloads: bool
    precision: str
    loss_scale: Values
    """The keys of the section `fp16` that say how the loss is scaled."""
    skips_overflows: bool
    """An update whose gradient is not finite is left out, although no loss is scaled."""

    def fsdp_plugin(self) -> FullyShardedDataParallelPlugin:
        """The `FSDP_*` variables fill the fields that a config has no word for."""
        if self.stage == 0:  # DDP, with master weights.
            return FullyShardedDataParallelPlugin(sharding_strategy="NO_SHARD", cpu_offload=False)
        return FullyShardedDataParallelPlugin(reshard_after_forward=self.stage == 3, cpu_offload=self.offloads)

    def described(self, processes: int) -> str:
        """What runs in DeepSpeed's place."""
        if processes == 1:
            way = "plain PyTorch on one process"
        elif self.stage == 0:
            way = "DDP"
        else:
            way = f"FSDP2 with reshard_after_forward={self.stage == 3}{' and CPU offload' if self.offloads else ''}"
        return f"ZeRO stage {self.stage} runs as {way}"


def translate(config: HfDeepSpeedConfig) -> Translation:
    """The precision must have been filled in."""
    found = config._values()
    stage = found.get("zero_optimization.stage", 0)
    precision = _precision(found, config.name)
    fp16 = keys.section(found, "fp16")
    checks_overflow = found.get("bf16.enabled") is True and found.get("bf16.check_grad_overflow") is not False
    return Translation(
        stage=stage,
        offloads=config.is_offload(),
        precision=precision,
        loss_scale={key: value for key, value in fp16.items() if key != "enabled" and value != AUTO},
        skips_overflows=checks_overflow and stage in (1, 2),
    )


def _precision(found: Values, name: str) -> str:
    enabled = [mode for mode in ("fp16", "bf16") if found.get(f"{mode}.enabled") is True]
    if found.get("torch_autocast.enabled") is True:
        dtype = found.get("torch_autocast.dtype", AUTO)
        if dtype != AUTO:
            enabled.append("bf16" if "bf" in dtype else "fp16")
        elif not enabled:
            raise ConfigurationError(f"{name}: torch_autocast has no dtype. Set it to bfloat16 or float16.")
    if len(set(enabled)) > 1:
        raise ConfigurationError(f"{name} enables both fp16 and bf16. Keep one of the two.")
    return enabled[0] if enabled else "no"


def clipping(found: Values) -> float:
    """The largest norm of an update's gradient, or 0 for no limit."""
    return float(explicit(found, "gradient_clipping", _DEFAULT_CLIPPING))


def accumulation(found: Values, ranks: int) -> int | None:
    """The micro-batches of each rank in an update, or None if the config leaves that to the script."""
    if "gradient_accumulation_steps" in found:
        steps: int | None = explicit(found, "gradient_accumulation_steps")
        return steps
    total = explicit(found, "train_batch_size")
    micro = explicit(found, "train_micro_batch_size_per_gpu")
    return max(total // (micro * ranks), 1) if total and micro else 1


def explicit(found: Values, path: str, default: Any = None) -> Any:
    """A value that is neither missing nor `"auto"`, or else the default."""
    value = found.get(path, AUTO)
    return default if value == AUTO else value


def parameters(found: Values, section: str, automatic: Values, name: str) -> Values:
    """The `params` of the `optimizer` or the `scheduler`, with the script's values in place of `"auto"`."""
    filled = keys.section(found, f"{section}.params")
    for key in filled:
        if filled[key] == AUTO:
            filled[key] = automatic.get(key)
        if filled[key] is None:
            stand_in = "DummyOptim" if section == "optimizer" else "DummyScheduler"
            raise ConfigurationError(
                f'{name}: {section}.params.{key} is "auto", and nothing gives its value. Write it there, or pass '
                f"{key}= to {stand_in}."
            )
    return filled
