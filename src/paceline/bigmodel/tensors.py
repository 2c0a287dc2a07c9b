"""Finding, moving and replacing a module's tensors."""

import contextvars
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from paceline.bigmodel.dotted_names import join
from paceline.bigmodel.sizes import torch_dtype
from paceline.core import nested, torch_private
from paceline.core.errors import ConfigurationError

Device = torch.device | str | int
TiedParamsMap = dict[int, dict[Any, Tensor]]

CPU = torch.device("cpu")
META = torch.device("meta")


@dataclass(frozen=True, slots=True)
class TensorSlot:
    """The place of one parameter or buffer. Tied tensors have several."""

    name: str
    module: Module
    attribute: str

    @property
    def tensor(self) -> Tensor:
        """What the slot holds now. For an offloaded weight that is its placeholder."""
        # Indexing the table could fetch the weight, and `get` does not.
        return cast(Tensor, torch_private.tensor_table(self.module, self.attribute).get(self.attribute))

    @property
    def is_saved(self) -> bool:
        """Whether the tensor is in the state dict."""
        return self.attribute not in torch_private.unsaved_buffers(self.module)

    def can_offload(self, offload_buffers: bool) -> bool:
        """Whether this is a parameter or, with `offload_buffers`, a buffer that a checkpoint would hold."""
        return isinstance(self.tensor, Parameter) or (offload_buffers and self.is_saved)

    def put(self, tensor: Tensor) -> None:
        """Replace what the slot holds."""
        torch_private.tensor_table(self.module, self.attribute)[self.attribute] = tensor
        if isinstance(self.module, torch.nn.RNNBase):
            # It keeps a second list of its weights. In a context of its own, the assignment fetches nothing.
            contextvars.Context().run(setattr, self.module, self.attribute, tensor)


def slots(module: Module, recurse: bool = True, prefix: str = "") -> list[TensorSlot]:
    """Every slot once: a module that has two names comes under the first."""
    owners = module.named_modules(prefix=prefix) if recurse else [(prefix, module)]
    return [
        TensorSlot(join(path, name), owner, name)
        for path, owner in owners
        for name, _ in every_name(owner, recurse=False)
    ]


def every_name(module: Module, recurse: bool = True) -> list[tuple[str, Tensor]]:
    """The parameters and then the buffers, each under every name that it has."""
    return [
        *module.named_parameters(recurse=recurse, remove_duplicate=False),
        *module.named_buffers(recurse=recurse, remove_duplicate=False),
    ]


def slot_at(module: Module, name: str) -> TensorSlot:
    """The slot that a user has named, which must hold a tensor."""
    path, _, attribute = name.rpartition(".")
    try:
        owner = functools.reduce(getattr, path.split("."), module) if path else module
        found = torch_private.tensor_table(owner, attribute).get(attribute)
    except AttributeError:
        found = None
    if found is None:
        raise ConfigurationError(f"{type(module).__name__} has no parameter or buffer named {name}.")
    return TensorSlot(name, owner, attribute)


@functools.cache
def normalize_device(device: Device) -> torch.device:
    """One spelling for each device.

    Args:
        device: A device, its name, or a GPU's number.

    Returns:
        The `torch.device`. The CPU has no index.

    Raises:
        ConfigurationError: `device` is none of these.
    """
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
    # A tensor of any class passes for a `Parameter` once torch has marked it as one, so the bases are asked.
    if type(old) is Parameter or Parameter not in type(old).__mro__:
        new: Tensor = Parameter(value if type(value) is Tensor else value.detach(), trains)
    else:
        new = value.detach().as_subclass(type(old)).requires_grad_(trains)
    if type(new) is type(old) and Parameter in type(old).__mro__:
        vars(new).update(vars(old))
    return new


def placeholder(old: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """What a slot holds while its tensor is elsewhere: one of the same shape and kind on the meta device."""
    if old.is_meta and dtype in (None, old.dtype):
        return old
    with torch.inference_mode(False):
        return like(old, torch.empty(old.shape, dtype=dtype or old.dtype, device=META))


def move(moves: Iterable[tuple[TensorSlot, torch.device]]) -> None:
    """Move tensors so that those that are tied, and go to the same device, stay tied. Placeholders stay as they are."""
    # The ids are taken first, because a tensor that has been moved is freed, and a new one may get its id.
    planned = [(slot, id(slot.tensor), device) for slot, device in moves]
    moved: dict[tuple[int, torch.device], Tensor] = {}
    for slot, old_id, device in planned:
        if (old_id, device) not in moved:
            if slot.tensor.is_meta or slot.tensor.device == device:
                continue
            moved[old_id, device] = _on_device(slot.tensor, device)
        slot.put(moved[old_id, device])


def _on_device(tensor: Tensor, device: torch.device) -> Tensor:
    if device == META:
        return placeholder(tensor)
    return tensor.to(device) if _packs_itself(tensor) else like(tensor, tensor.detach().to(device))


def _packs_itself(tensor: Tensor) -> bool:
    """Whether the class has a `to` of its own. Quantised classes convert their data there, into another shape."""
    return type(tensor).to is not Tensor.to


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
    """Move one parameter or buffer, or give it a value. Unlike `to`, this can fill a tensor on the meta device.

    The module gets a new tensor, so other names of a tied parameter, and an optimizer, keep the old one. No other rank
    takes part.

    Args:
        module: The module that holds the tensor, directly or not.
        tensor_name: Its name in `module`, such as `"layers.0.weight"`.
        device: Where it goes: a device, its name, or a GPU's number.
        value: What it is to hold, in its present shape. By default it keeps its values.
        dtype: The dtype for floating-point and complex values; others then keep their own. By default the tensor keeps
            its present dtype.
        fp16_statistics: The scales of an 8-bit weight of bitsandbytes, which become the tensor's `SCB`.
        tied_params_map: For the `data_ptr()` of each tied tensor, its copies by device. A copy that is there is used,
            and a new one is added.
        non_blocking: Passed to `Tensor.to`.
        clear_cache: Empty torch's cache of memory afterwards, if `device` is a GPU.

    Raises:
        ConfigurationError: There is no such tensor, device or dtype, `value` has another shape, or the tensor is on
            the meta device and no value is given.
    """
    slot = slot_at(module, tensor_name)
    target = normalize_device(device)
    given = None if value is None else torch.as_tensor(value)
    source = slot.tensor if given is None else given
    _check_source(slot, source, target)
    copies = (tied_params_map or {}).get(source.data_ptr())
    if copies is not None and device in copies:
        slot.put(copies[device])
        return
    new = _replacement(slot.tensor, given, target, _target_dtype(slot.tensor, source, dtype), non_blocking)
    if fp16_statistics is not None:
        vars(new)["SCB"] = fp16_statistics.to(target)
    slot.put(new)
    if copies is not None:
        copies[device] = new
    if clear_cache and target.type not in ("cpu", "meta"):
        torch.get_device_module(target).empty_cache()


def _is_quantised(tensor: Tensor) -> bool:
    return isinstance(tensor, Parameter) and _packs_itself(tensor)


def _check_source(slot: TensorSlot, source: Tensor, target: torch.device) -> None:
    if source.is_meta and target != META:
        raise ConfigurationError(f"{slot.name} is on the meta device and holds no data. Pass its value.")
    if source.shape != slot.tensor.shape and not _is_quantised(slot.tensor):
        raise ConfigurationError(
            f"The value for {slot.name} has the shape {tuple(source.shape)}, but the model has "
            f"{tuple(slot.tensor.shape)}."
        )


def _target_dtype(old: Tensor, source: Tensor, dtype: torch.dtype | str | None) -> torch.dtype:
    if dtype is None:
        return old.dtype
    return torch_dtype(dtype) if source.is_floating_point() or source.is_complex() else source.dtype


def _replacement(
    old: Tensor, value: Tensor | None, device: torch.device, dtype: torch.dtype, non_blocking: bool
) -> Tensor:
    if value is None and (old.device, old.dtype) == (device, dtype):
        return old
    if _is_quantised(old):
        unpacked = old if value is None else like(old, value.to(dtype))
        return like(old, unpacked.to(device))
    source = old if value is None else value
    return like(old, source.detach().to(device, dtype, non_blocking=non_blocking))


def named_module_tensors(
    module: Module, include_buffers: bool = True, recurse: bool = False, remove_non_persistent: bool = False
) -> Iterator[tuple[str, Tensor]]:
    """Go through a module's parameters, and then its buffers.

    No other rank takes part.

    Args:
        module: The module.
        include_buffers: Whether buffers come at all.
        recurse: Include the tensors of the modules inside it.
        remove_non_persistent: Leave out the buffers that are not in the state dict.

    Yields:
        Each tensor after its name. A tied one comes once.
    """
    yield from module.named_parameters(recurse=recurse)
    if include_buffers:
        for name, buffer in module.named_buffers(recurse=recurse):
            if not remove_non_persistent or slot_at(module, name).is_saved:
                yield name, buffer


def id_tensor_storage(tensor: Tensor) -> tuple[torch.device, int, int]:
    """Identify the memory behind a tensor.

    No other rank takes part.

    Args:
        tensor: A dense tensor.

    Returns:
        The device, address and bytes of its storage, which are equal for all views of it. On the meta device every
        address is 0.
    """
    storage = tensor.untyped_storage()
    return tensor.device, storage.data_ptr(), storage.nbytes()


def find_device(data: Any) -> torch.device | None:
    """Find where a batch is.

    No other rank takes part.

    Args:
        data: A tensor, or containers with tensors among their items.

    Returns:
        The device of the first tensor, or `None` if there is none.
    """
    return next((tensor.device for tensor in nested.tensors(data)), None)


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Like `torch.equal`, but NaN equals itself."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(_as_bytes(first), _as_bytes(second))


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
