"""What one rank's training holds beyond the weights: its buffers, and the gradients of an open window.

This is the part `replica` of a checkpoint. Gradients go by their parameter's place in `Prepared.all_parameters()`.
"""

from typing import Any

import torch

from paceline.training import wrappers
from paceline.training.engine import Engine

CLOSED_WINDOW: dict[str, Any] = {"gradients": {}, "mean": {}, "weighted": None, "reproducible": {}}
"""The entries of a state that drop its open window."""


def capture(engine: Engine) -> dict[str, Any]:
    """This rank's state, with its own tensors and not copies."""
    prepared = engine.prepared
    pending = _pending_parameters(engine)
    gradients = {}
    zeroed = []
    for index, parameter in enumerate(prepared.all_parameters()):
        if parameter.grad is not None and parameter in pending:
            gradients[index] = parameter.grad
        elif parameter.grad is not None and not parameter.grad.is_sparse:
            # After zero_grad(set_to_none=False) an unused parameter is still stepped, with a gradient of zero.
            zeroed.append(index)
    window = engine.strategy.window_state()
    return {
        "gradients": gradients,
        "zeroed": zeroed,
        "buffers": [_own_tensors(model) if engine.topology.world.size > 1 else {} for model in prepared.models],
        "wrappers": [engine.strategy.wrapper_state(model) for model in prepared.models],
        "mean": window["mean"],
        "weighted": engine.weighted,
        "reproducible": window["reproducible"],
        "optimizers": [(one.step_was_skipped, one.holds_unused_gradients) for one in prepared.optimizers],
    }


def restore(engine: Engine, state: dict[str, Any], is_own: bool, is_complete: bool) -> None:
    """`is_own`: this very rank saved `state`. `is_complete`: the run has the models and optimizers that were saved."""
    prepared = engine.prepared
    parameters = prepared.all_parameters()
    for parameter in parameters:
        parameter.grad = None
    engine.weighted = state["weighted"]
    engine.strategy.load_window_state(state)
    if not is_complete:
        return
    zeroed = set(state["zeroed"])
    for index, parameter in enumerate(parameters):
        if index in state["gradients"]:
            parameter.grad = state["gradients"][index].to(parameter.device)
        elif index in zeroed:
            parameter.grad = torch.zeros_like(parameter)
    for optimizer, (was_skipped, holds_gradients) in zip(prepared.optimizers, state["optimizers"], strict=True):
        optimizer._restore(was_skipped, holds_gradients)
    for model, buffers, wrapper_state in zip(prepared.models, state["buffers"], state["wrappers"], strict=True):
        engine.strategy.load_wrapper_state(model, wrapper_state if is_own else None)
        if is_own and buffers:
            _load_own_tensors(wrappers.bare(model), buffers)


def _load_own_tensors(module: torch.nn.Module, saved: dict[str, torch.Tensor]) -> None:
    names = {wrappers.plain_name(name): name for name, _ in (*module.named_buffers(), *module.named_parameters())}
    state = {names.get(wrappers.plain_name(name), name): tensor for name, tensor in saved.items()}
    # These go by torch's names, which a `load_state_dict` of the model's own may not take.
    torch.nn.Module.load_state_dict(module, state, strict=False)


def _pending_parameters(engine: Engine) -> set[torch.Tensor]:
    if engine.loop.micro_step:
        return set(engine.prepared.all_parameters())
    waiting = [optimizer for optimizer in engine.prepared.optimizers if optimizer.holds_unused_gradients]
    return {parameter for optimizer in waiting for group in optimizer.param_groups for parameter in group["params"]}


def _own_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    module = wrappers.bare(model)
    wrapper = wrappers.ddp_of(model)
    ignored = wrapper.parameters_to_ignore if wrapper else ()
    unsynced = {name: one for name, one in module.named_parameters() if name in ignored} if ignored else {}
    return wrappers.persistent_buffers(module) | unsynced
