"""Finding and replacing a module's tensors."""

import contextvars
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from paceline.bigmodel.sizes import torch_dtype
from paceline.core import nested, torch_private
from paceline.core.errors import ConfigurationError

Device = torch.device | str | int
TiedParamsMap = dict[int, dict[Any, Tensor]]

CPU = torch.device("cpu")
META = torch.device("meta")


@dataclass(frozen=True, slots=True)
class Slot:
    """The place of one parameter or buffer. Tied tensors have several."""

    name: str
    module: Module
    attribute: str

    @property
    def tensor(self) -> Tensor:
        # `get` shows what the slot holds, where indexing could fetch an offloaded tensor.
        return cast(Tensor, torch_private.tensor_table(self.module, self.attribute).get(self.attribute))

    @property
    def is_saved(self) -> bool:
        return self.attribute not in torch_private.unsaved_buffers(self.module)

    def can_offload(self, offload_buffers: bool) -> bool:
        return isinstance(self.tensor, Parameter) or (offload_buffers and self.is_saved)

    def put(self, tensor: Tensor) -> None:
        torch_private.tensor_table(self.module, self.attribute)[self.attribute] = tensor
        if isinstance(self.module, torch.nn.RNNBase):
            # It keeps a second list of its weights. In a context of its own, the assignment fetches nothing.
            contextvars.Context().run(setattr, self.module, self.attribute, tensor)


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def slots(module: Module, recurse: bool = True, prefix: str = "") -> list[Slot]:
    """Every slot once: a module that has two names comes under the first."""
    return [
        Slot(join(path, name), owner, name)
        for path, owner in (module.named_modules(prefix=prefix) if recurse else [(prefix, module)])
        for name, _ in every_name(owner, recurse=False)
    ]


def every_name(module: Module, recurse: bool = True) -> list[tuple[str, Tensor]]:
    return [
        *module.named_parameters(recurse=recurse, remove_duplicate=False),
        *module.named_buffers(recurse=recurse, remove_duplicate=False),
    ]


def slot_at(module: Module, name: str) -> Slot:
    path, _, attribute = name.rpartition(".")
    try:
        owner = functools.reduce(getattr, path.split("."), module) if path else module
        found = torch_private.tensor_table(owner, attribute).get(attribute)
    except AttributeError:
        found = None
    if found is None:
        raise ConfigurationError(f"{type(module).__name__} has no parameter or buffer named {name}.")
    return Slot(name, owner, attribute)


@functools.cache
def normalize_device(device: Device) -> torch.device:
    """A `torch.device`. A number means that GPU."""
    if isinstance(device, int) and device >= 0:
        return torch.device((torch.accelerator.current_accelerator() or torch.device("cuda")).type, device)
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError):
        raise ConfigurationError(
            f"{device!r} is not a device. Use a GPU's number as an integer, or a name such as 'cuda:0' or 'cpu'."
        ) from None
    return CPU if found.type == "cpu" else found


def like(old: Tensor, value: Tensor) -> Tensor:
    """`value` as the kind of tensor that `old` is: a buffer, or a parameter with the same class and attributes."""
    if not isinstance(old, Parameter):
        return value.detach() if isinstance(value, Parameter) else value
    trains = old.requires_grad and (value.is_floating_point() or value.is_complex())
    if type(old) is Parameter or Parameter not in type(old).__mro__:
        new: Tensor = Parameter(value if type(value) is Tensor else value.detach(), trains)
    else:
        new = value.detach().as_subclass(type(old)).requires_grad_(trains)
    if type(new) is type(old) and Parameter in type(old).__mro__:
        vars(new).update(vars(old))
    return new


def placeholder(old: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """What stands in a slot while its tensor is elsewhere."""
    if old.is_meta and dtype in (None, old.dtype):
        return old
    with torch.inference_mode(False):
        return like(old, torch.empty(old.shape, dtype=dtype or old.dtype, device=META))


def set_module_tensor_to_device(
    module: Module,
    tensor_name: str,
    device: Device,
    value: Any = None,
    dtype: torch.dtype | str | None = None,
    fp16_statistics: Tensor | None = None,
    tied_params_map: TiedParamsMap | None = None,
    non_blocking: bool = False,
    clear_cache: bool = True,
) -> None:
    """Move one parameter or buffer, or replace it with `value`, cast to `dtype` or else to the present dtype."""
    slot, target = slot_at(module, tensor_name), normalize_device(device)
    old = slot.tensor
    source = old if value is None else torch.as_tensor(value)
    if source.is_meta and target != META:
        raise ConfigurationError(f"{tensor_name} is on the meta device and holds no data. Pass its value.")
    # A quantised parameter class packs its data into another shape, in its own `to`.
    packs = isinstance(old, Parameter) and type(old).to is not Tensor.to
    if source.shape != old.shape and not packs:
        raise ConfigurationError(
            f"The value for {tensor_name} has the shape {tuple(source.shape)}, but the model has {tuple(old.shape)}."
        )
    copies = (tied_params_map or {}).get(source.data_ptr())
    if copies is not None and device in copies:
        slot.put(copies[device])
        return
    if dtype is None:
        wanted = old.dtype
    else:
        wanted = torch_dtype(dtype) if source.is_floating_point() or source.is_complex() else source.dtype
    if value is None and (old.device, old.dtype) == (target, wanted):
        new = old
    elif packs:
        new = like(old, (old if value is None else like(old, source.to(wanted))).to(target))
    else:
        new = like(old, source.detach().to(target, wanted, non_blocking=non_blocking))
    if fp16_statistics is not None:
        vars(new)["SCB"] = fp16_statistics.to(target)  # Where bitsandbytes looks for them.
    slot.put(new)
    if copies is not None:
        copies[device] = new
    if clear_cache and target.type not in ("cpu", "meta"):
        torch.get_device_module(target).empty_cache()


def named_module_tensors(
    module: Module, include_buffers: bool = True, recurse: bool = False, remove_non_persistent: bool = False
) -> Iterator[tuple[str, Tensor]]:
    """The parameters and then the buffers."""
    yield from module.named_parameters(recurse=recurse)
    if include_buffers:
        for name, buffer in module.named_buffers(recurse=recurse):
            if not remove_non_persistent or slot_at(module, name).is_saved:
                yield name, buffer


def id_tensor_storage(tensor: Tensor) -> tuple[torch.device, int, int]:
    """A value that is equal for tensors that share their memory."""
    storage = tensor.untyped_storage()
    return tensor.device, storage.data_ptr(), storage.nbytes()


def find_device(data: Any) -> torch.device | None:
    """The device of the first tensor in a nested value."""
    return next((tensor.device for tensor in nested.tensors(data)), None)


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Like `torch.equal`, but NaN equals itself."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(*(it.detach().cpu().contiguous().view(-1).view(torch.uint8) for it in (first, second)))
