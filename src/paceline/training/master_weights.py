"""fp32 master weights for a model that comes in half precision. A step in bf16 would round small updates away.

`widen` converts a model's trained parameters in place, so there is no second copy to keep equal, and a checkpoint holds
all their bits. Each module records the types that its tensors came in, and an export goes back to those. Frozen
matrices stay as they are, because a large frozen model would take twice the memory. `late_masters` converts those that
the script unfreezes.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from paceline.core import dtensor, ties, torch_private
from paceline.core.errors import TrainingWarning, warn
from paceline.training import hidden_state, wrappers

_HALF = (torch.float16, torch.bfloat16)
_RECORD = "_paceline_own_dtypes"
"""An attribute of a module: the type that each of its half-precision tensors came in, by name. Copies inherit it."""


def are_needed(model: Module) -> bool:
    """Whether the model trains a parameter in half precision."""
    return any(parameter.requires_grad and parameter.dtype in _HALF for parameter in model.parameters())


def widen(modules: Iterable[Module], with_vectors: bool = False) -> None:
    """Convert these modules' own trained parameters to fp32, and with them their frozen vectors. Ties stay.

    Master weights can make activations fp32, and the kernel of a frozen norm then wants its weights in fp32 too.
    `with_vectors` converts those even if the master weights are in another part of the model.
    """
    found = [(module, name, tensor) for module in modules for name, tensor in _half_tensors(module)]
    for module, name, tensor in found:
        vars(module).setdefault(_RECORD, {})[name] = tensor.dtype
    with_vectors = with_vectors or any(tensor.requires_grad for _, _, tensor in found)
    widened: dict[Tensor, Tensor] = {}
    for module, name, tensor in found:
        if tensor.requires_grad or (with_vectors and tensor.ndim < 2):
            if tensor not in widened:
                widened[tensor] = _widened(tensor)
            setattr(module, name, widened[tensor])


def widen_in_place(tensor: Tensor) -> None:
    """Convert one tensor and its gradient to fp32. Optimizers, and all else that holds it, still do."""
    gradient = tensor.grad
    if dtensor.is_sharded(tensor):
        torch_private.replace_shard_data(tensor, tensor.detach().float())
    else:
        tensor.data = tensor.data.float()
    if gradient is not None:
        tensor.grad = gradient.float()


def widen_state(optimizer: Optimizer, models: Iterable[Module]) -> None:
    """Convert what an optimizer had built for parameters before they were widened, such as Adagrad's sums."""
    masters = {
        id(tensor): dtype for model in models for _, tensor, dtype in _recorded(model) if tensor.dtype is not dtype
    }
    for part in (optimizer, *hidden_state.inner_optimizers(optimizer).values()) if masters else ():
        for parameter, state in getattr(part, "state", {}).items():
            for name, value in state.items() if id(parameter) in masters else ():
                if isinstance(value, Tensor) and value.dtype is masters[id(parameter)]:
                    state[name] = value.float()


def left_in_half(model: Module) -> dict[str, Tensor]:
    """The parameters that `widen` found frozen, by name."""
    return {name: tensor for name, tensor, _ in _recorded(model) if tensor.dtype in _HALF}


def warn_if_missing(model: Module) -> None:
    """For a model that the script has sharded itself, whose types FSDP has fixed by now."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.dtype in _HALF:
            warn(
                f"This model came sharded, with {name} in {parameter.dtype}. It is stepped in that type, which rounds "
                "small updates away. Convert it to fp32 before sharding it, or leave the sharding to prepare().",
                TrainingWarning,
            )
            return


def own_dtypes(model: Module) -> dict[str, str]:
    """For each tensor that has been widened, the name of the type that it came in, as checkpoints store it."""
    recorded = _recorded(model)
    return {name: str(dtype).removeprefix("torch.") for name, tensor, dtype in recorded if tensor.dtype is not dtype}


def in_own_dtypes(model: Module, state: dict[str, Any]) -> dict[str, Any]:
    """Replace the master weights in a model's `state_dict` with copies in the types that it came with. Ties stay."""
    copies: dict[int, Tensor] = {}
    for key, (tensor, dtype) in _widened_entries(model, state).items():
        if id(tensor) not in copies:
            copies[id(tensor)] = state[key].to(dtype)
        state[key] = copies[id(tensor)]
    return state


def _half_tensors(module: Module) -> Iterator[tuple[str, Tensor]]:
    named: list[tuple[str, Tensor]] = list(module.named_parameters(recurse=False, remove_duplicate=False))
    # A batch norm's kernel wants its statistics in the type of its weights.
    if getattr(module, "track_running_stats", False):
        named += module.named_buffers(recurse=False)
    return ((name, tensor) for name, tensor in named if tensor.dtype in _HALF)


def _widened(tensor: Tensor) -> Tensor:
    if dtensor.is_sharded(tensor):  # Its `data` is replaced only where a new parameter will not do.
        return Parameter(tensor.detach().float(), tensor.requires_grad)
    widen_in_place(tensor)
    return tensor


def _recorded(model: Module) -> Iterator[tuple[str, Tensor, torch.dtype]]:
    """Each recorded tensor under each of its names, with the type that it came in."""
    for path, module in model.named_modules(remove_duplicate=False):
        for name, dtype in vars(module).get(_RECORD, {}).items():
            if isinstance(tensor := getattr(module, name, None), Tensor):
                yield wrappers.plain_name(f"{path}.{name}" if path else name), tensor, dtype


def _widened_entries(model: Module, state: Mapping[str, Any]) -> dict[str, tuple[Tensor, torch.dtype]]:
    by_name = {name: (tensor, dtype) for name, tensor, dtype in _recorded(model) if tensor.dtype is torch.float32}
    # A `state_dict` of the model's own may rename them. Ranks with an empty shard could not follow that.
    by_memory = {ties.identity(entry[0]): entry for entry in by_name.values() if not dtensor.is_sharded(entry[0])}
    entries = {
        key: by_name.get(wrappers.plain_name(key)) or by_memory.get(ties.identity(value))
        for key, value in state.items()
        if by_name and isinstance(value, Tensor)
    }
    return {key: entry for key, entry in entries.items() if entry}
