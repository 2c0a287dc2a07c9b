"""Which modules FSDP gathers as one, and what is done to them before that."""

import fnmatch
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.utils.checkpoint import checkpoint

from paceline.core.errors import ConfigurationError, UnsupportedError

_SELF_CONTAINED = ("colwise_gather_output", "colwise_rep", "embedding_rowwise")
"""Styles whose input and output are whole, so that the module may also stay whole."""


def choose(model: Module, policy: Callable[..., bool] | None) -> list[Module]:
    """The modules below `model` that torch's kind of policy picks, each before those around it."""
    units: list[Module] = []
    uses = _uses(model)

    def visit(module: Module) -> int:
        """Returns how many values are in units now."""
        assert policy is not None
        size = sum(parameter.numel() for parameter in module.parameters())
        if not policy(module=module, recurse=True, nonwrapped_numel=size):
            return 0
        taken = sum(map(visit, module.children()))
        runs = module is not model and type(module).forward is not Module.forward and module not in units
        may_be_unit = runs and size > taken and _is_apart(module, uses)
        if may_be_unit and policy(module=module, recurse=False, nonwrapped_numel=size - taken):
            units.append(module)
            return size
        return taken

    if policy is not None:
        visit(model)
    return units


def batch_norms(model: Module) -> list[Module]:
    """Their statistics stay in fp32, and so must their weights."""
    return [it for it in model.modules() if getattr(it, "track_running_stats", False) and list(it.parameters())]


def split_layers(model: Module) -> dict[Module, Any]:
    """torch's style for each module that the model's `tp_plan` names, as transformers' models have one."""
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

    styles = {"colwise": ColwiseParallel(), "rowwise": RowwiseParallel()}
    styles |= dict.fromkeys(_SELF_CONTAINED[:2], ColwiseParallel(output_layouts=Replicate()))
    styles["embedding_rowwise"] = RowwiseParallel(input_layouts=Replicate())
    plan, uses, found = getattr(model, "tp_plan", None) or {}, _uses(model), {}
    for name, module in model.named_modules():
        for pattern, style in plan.items():
            if pattern.count(".") != name.count(".") or not fnmatch.fnmatchcase(name, pattern):
                continue
            if not isinstance(style, ParallelStyle) and style not in styles:
                raise UnsupportedError(
                    f"The model's tp_plan splits {name} as {style!r}, and Paceline has {', '.join(styles)}. Split the "
                    "model before prepare(), over accelerator.torch_device_mesh['tp']."
                )
            if _is_apart(module, uses):
                found[module] = styles.get(style, style)
            elif style not in _SELF_CONTAINED:
                raise ConfigurationError(
                    f"{name} is tied to another module, so it cannot be split. Take it off tp_plan."
                )
    if unmatched := [it for it in plan if not fnmatch.filter([name for name, _ in model.named_modules()], it)]:
        raise ConfigurationError(
            f"The model's tp_plan names {unmatched}, which match no module. Correct it or, if the model is inside a "
            "wrapper such as peft's, split it before wrapping it."
        )
    return found


class Recomputed:
    """Stands in for a module's `forward`, and keeps no activations. A wrapper would change the parameters' names."""

    def __init__(self, module: Module) -> None:
        self.module, self.replaced = module, vars(module).get("forward")

    @property
    def __wrapped__(self) -> Any:
        return self.replaced or type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (self.module.training and torch.is_grad_enabled()):
            return self.__wrapped__(*args, **kwargs)
        kwargs = {name: _without_cache(value) for name, value in kwargs.items()}
        run = self.__wrapped__
        return checkpoint(lambda *given: run(*given, **kwargs), *map(_without_cache, args), use_reentrant=False)


def recompute(model: Module, units: list[Module]) -> None:
    if not units:
        raise ConfigurationError(
            "activation_checkpointing recomputes the wrapped modules, and the policy wraps none of "
            f"{type(model).__name__}. Set transformer_cls_names_to_wrap or min_num_params."
        )
    for unit in units:
        if not isinstance(vars(unit).get("forward"), Recomputed):
            unit.forward = Recomputed(unit)


def _without_cache(value: Any) -> Any:
    """The second run would append to transformers' cache of keys and values again."""
    is_cache = any(it.__name__ == "Cache" and it.__module__.startswith("transformers.") for it in type(value).__mro__)
    if is_cache and value.get_seq_length():
        raise ConfigurationError("activation_checkpointing cannot train with past_key_values. Leave out one of them.")
    return None if is_cache else value


def _uses(module: Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _is_apart(module: Module, uses: Counter[int]) -> bool:
    """Whether no weight of `module` is tied to one outside it. Tied ones must be gathered together."""
    return all(count == uses[key] for key, count in _uses(module).items())
