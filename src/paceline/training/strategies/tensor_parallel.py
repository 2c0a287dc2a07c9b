"""Which layers are split over the `tp` axis, and how, by a model's `tp_plan`."""

import fnmatch
from typing import Any

from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel
from torch.nn import Module

from paceline.core import dtensor
from paceline.core.errors import ConfigurationError, ConfigurationWarning, UnsupportedError, warn
from paceline.training.strategies import fsdp_units

_STYLES = {
    "colwise": ColwiseParallel(),
    "rowwise": RowwiseParallel(),
    "colwise_gather_output": ColwiseParallel(output_layouts=Replicate()),
    "colwise_rep": ColwiseParallel(output_layouts=Replicate()),
    "embedding_rowwise": RowwiseParallel(input_layouts=Replicate()),
}
_SELF_CONTAINED = ("colwise_gather_output", "colwise_rep", "embedding_rowwise")
"""Styles whose input and output are not split, so that the module may also stay unsplit."""


def styles_for(model: Module, tp_size: int) -> dict[Module, Any]:
    """torch's style for each module that is still to be split."""
    if tp_size == 1 or any(map(dtensor.is_sharded, model.parameters())):
        return {}
    styles = _planned_styles(model)
    if not styles:
        warn(
            f"tp_size is {tp_size}, but no layer of {type(model).__name__} is split, so that many processes do the "
            "same work. Give it a tp_plan, or split it over accelerator.torch_device_mesh['tp'] before prepare().",
            ConfigurationWarning,
        )
    return styles


def _planned_styles(model: Module) -> dict[Module, Any]:
    plan = getattr(model, "tp_plan", None) or {}
    modules = dict(model.named_modules())
    uses = fsdp_units.parameter_uses(model)
    styles = {}
    for name, module in modules.items():
        for pattern, style in plan.items():
            if pattern.count(".") != name.count(".") or not fnmatch.fnmatchcase(name, pattern):
                continue
            torch_style = _torch_style(name, style)
            if fsdp_units.is_untied(module, uses):
                styles[module] = torch_style
            elif style not in _SELF_CONTAINED:
                raise ConfigurationError(
                    f"{name} is tied to another module, so it cannot be split. Take it off tp_plan."
                )
    if unmatched := [pattern for pattern in plan if not fnmatch.filter(modules, pattern)]:
        raise ConfigurationError(
            f"The model's tp_plan names {unmatched}, which match no module. Correct it or, if the model is inside a "
            "wrapper such as peft's, split it before wrapping it."
        )
    return styles


def _torch_style(name: str, style: Any) -> ParallelStyle:
    if isinstance(style, ParallelStyle):
        return style
    if style not in _STYLES:
        raise UnsupportedError(
            f"The model's tp_plan splits {name} as {style!r}, and Paceline has {', '.join(_STYLES)}. Split the "
            "model before prepare(), over accelerator.torch_device_mesh['tp']."
        )
    return _STYLES[style]
