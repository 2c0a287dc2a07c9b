"""What one rank's training holds beyond the weights: its buffers, and the gradients of an open window."""

from dataclasses import asdict
from typing import Any

import torch

from paceline.training import wrappers
from paceline.training.engine import Engine
from paceline.training.loss_weighting import WeightedMean
from paceline.training.strategies.ddp import Replicated


def capture(engine: Engine) -> dict[str, Any]:
    step = engine.step
    pending = _pending_parameters(engine)
    held = {at: (it.grad, it in pending) for at, it in enumerate(engine.all_parameters()) if it.grad is not None}
    return {
        "gradients": {at: gradient for at, (gradient, unused) in held.items() if unused},
        # After zero_grad(set_to_none=False) an unused parameter is still stepped, with a gradient of zero.
        "zeroed": [at for at, (gradient, unused) in held.items() if not unused and not gradient.is_sparse],
        "buffers": [_own_tensors(model) if engine.sharding.grid.world.size > 1 else {} for model in engine.models],
        "wrappers": [
            it.replica_state() if isinstance(it, Replicated) else None for it in map(wrappers.replicated, engine.models)
        ],
        "mean": asdict(engine.mean) if step.micro_step else {},
        "weighted": engine.weighted,
        "reproducible": engine.reproducible.state() if engine.reproducible else {},
        "optimizers": [(it.step_was_skipped, it.holds_unused_gradients) for it in engine.optimizers],
    }


def restore(engine: Engine, state: dict[str, Any], own: bool, complete: bool) -> None:
    """`own`: this very rank saved `state`. `complete`: the run has the models and optimizers that were saved."""
    parameters = engine.all_parameters()
    for parameter in parameters:
        parameter.grad = None
    engine.mean, engine.weighted = WeightedMean(**{**state["mean"], "turn": -1}), state["weighted"]
    if engine.reproducible:
        engine.reproducible.load_state(state["reproducible"])
    if not complete:
        return
    zeroed = set(state["zeroed"])
    for at, parameter in enumerate(parameters):
        if at in state["gradients"]:
            parameter.grad = state["gradients"][at].to(parameter.device)
        elif at in zeroed:
            parameter.grad = torch.zeros_like(parameter)
    for optimizer, (skipped, waiting) in zip(engine.optimizers, state["optimizers"], strict=True):
        optimizer.step_was_skipped, optimizer._backwards = skipped, engine.step.backwards - waiting
    for model, buffers, saved in zip(engine.models, state["buffers"], state["wrappers"], strict=True):
        if isinstance(wrapper := wrappers.replicated(model), Replicated):
            wrapper.load_replica_state(saved if own and saved else {"syncs_buffers": True})
        if own and buffers:
            wrappers.bare(model).load_state_dict(buffers, strict=False)


def _pending_parameters(engine: Engine) -> set[torch.Tensor]:
    if engine.step.micro_step:
        return set(engine.all_parameters())
    waiting = [optimizer for optimizer in engine.optimizers if optimizer.holds_unused_gradients]
    return {parameter for optimizer in waiting for group in optimizer.param_groups for parameter in group["params"]}


def _own_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    module, wrapper = wrappers.bare(model), wrappers.replicated(model)
    ignored = wrapper.parameters_to_ignore if wrapper else ()
    return wrappers.persistent_buffers(module) | {name: it for name, it in module.named_parameters() if name in ignored}
