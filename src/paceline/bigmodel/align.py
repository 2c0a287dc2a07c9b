"""The hook that brings a module's inputs and offloaded weights to the device on which it runs.

The hook *lends* the weights to their slots:

1. `_load` fetches the weight of each slot that holds a placeholder, puts it there, and counts one more user. A call of
   the module does that, and so do `load_state_dict`, `align_module_device`, and another module's `forward` that reads
   one of the weights.
2. `_unload` counts one user less. After the last, it puts the placeholders back.
3. A weight that has changed meanwhile is first copied to the CPU, and the copy is what is lent from then on.

Each `_load` is matched by one `_unload`, also after an error, and both hold the lock that a model's hooks share. A slot
that holds a real tensor at step 1 is left alone. No file is ever written.
"""

import functools
import threading
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from paceline.bigmodel import mapped, offload
from paceline.bigmodel.dotted_names import join
from paceline.bigmodel.hooks import BORROWED, Inputs, ModelHook, hooks_of, send, send_inputs
from paceline.bigmodel.prefetch import FetchRequest, Prefetcher
from paceline.bigmodel.tensors import (
    CPU,
    META,
    Device,
    TensorSlot,
    TiedParamsMap,
    find_device,
    like,
    move,
    normalize_device,
    placeholder,
    same_bits,
    set_module_tensor_to_device,
    slots,
)
from paceline.core import pickling, torch_private
from paceline.core.errors import ConfigurationError, PacelineError


class _Loan(NamedTuple):
    """A weight that is in its slot for the time being."""

    slot: TensorSlot
    placeholder: Tensor
    tensor: Tensor
    writes: int
    """How often the tensor had been changed in place when it was lent."""


class _LostGradientError(PacelineError, RuntimeError):
    """`backward` has reached an offloaded weight."""


class AlignDevicesHook(ModelHook):
    """Moves a module's inputs to the device on which it runs, and can keep its weights elsewhere between calls.

    Adding the hook raises a `ConfigurationError` if a tensor to offload is on the meta device and not in `weights_map`.

    Args:
        execution_device: Where the module runs. Its tensors that are not offloaded go there when the hook is added. By
            default nothing is moved, and offloaded weights are used on the CPU.
        offload: Have the parameters there only during a call. Between calls they are on the meta device.
        io_same_device: Send the output to the device of the first input tensor.
        weights_map: The values of the offloaded tensors, by their names in the module. By default, the module's own,
            on the CPU.
        offload_buffers: With `offload`, also offload the buffers that are in the state dict.
        place_submodules: Treat the tensors of the modules inside it as its own.
        skip_keys: The keyword arguments, and the keys in them and in the output, whose values are not moved.
        tied_params_map: For the `data_ptr()` of each tied tensor, its copies by device, which several hooks share.
    """

    _FIELDS = (
        *("execution_device", "offload", "io_same_device", "weights_map", "offload_buffers", "place_submodules"),
        *("skip_keys", "input_device", "original_devices"),
        *("_names", "_request", "_prefetcher", "_turn", "_label", "_handles", "_fast_path"),
    )
    # Addresses mean nothing in a copy. One that is made during a call keeps the weights that it then has.
    _NOT_PICKLED = ("tied_params_map", "_loans", "_users", "_is_loading", "_own_lock", "_served_by")

    def __init__(
        self,
        execution_device: Device | None = None,
        offload: bool = False,
        io_same_device: bool = False,
        weights_map: Mapping[str, Any] | None = None,
        offload_buffers: bool = False,
        place_submodules: bool = False,
        skip_keys: str | Iterable[str] | None = None,
        tied_params_map: TiedParamsMap | None = None,
    ) -> None:
        self.execution_device = execution_device
        self.offload = offload
        self.io_same_device = io_same_device
        self.weights_map = weights_map
        self.offload_buffers = offload_buffers
        self.place_submodules = place_submodules
        self.skip_keys = skip_keys
        self.tied_params_map = tied_params_map
        self.input_device: torch.device | None = None
        self.original_devices: dict[str, torch.device] = {}
        self._names: list[str] = []
        """The offloaded tensors."""
        self._request: FetchRequest | None = None
        self._prefetcher: Prefetcher | None = None
        self._turn = 0
        self._label = ""
        """What errors call the module."""
        self._handles: list[Any] = []
        self._fast_path = None
        self._start_idle()

    def _start_idle(self) -> None:
        self._loans: list[_Loan] = []
        self._users = 0
        self._is_loading = False
        self._own_lock = threading.RLock()

    def __repr__(self) -> str:
        names = ("execution_device", "offload", "io_same_device", "offload_buffers", "place_submodules", "skip_keys")
        return f"AlignDevicesHook({', '.join(f'{name}={getattr(self, name)}' for name in names)})"

    def __getstate__(self) -> dict[str, Any]:
        return pickling.pack_with_added(self, self._FIELDS, own=self._NOT_PICKLED)

    def __setstate__(self, state: Any) -> None:
        pickling.unpack(self, state, self._FIELDS)
        self.tied_params_map = None
        self._start_idle()

    @property
    def _weights(self) -> Mapping[str, Any]:
        return {} if self.weights_map is None else self.weights_map

    @property
    def _lock(self) -> Any:
        return self._prefetcher.lock if self._prefetcher else self._own_lock

    def init_hook(self, module: Module) -> Module:
        own = slots(module, self.place_submodules)
        offloaded = self._slots_to_offload(own) if self.offload else []
        names = [slot.name for slot in offloaded]
        self.original_devices = {slot.name: slot.tensor.device for slot in own} if self.offload else {}
        if self.execution_device is not None:
            resident = [slot for slot in own if not slot.tensor.is_meta and slot.name not in names]
            self._place(module, resident, self.execution_device)
        move((slot, META) for slot in offloaded)
        self._manage(module, names, type(module).__name__)
        return module

    def _slots_to_offload(self, own: list[TensorSlot]) -> list[TensorSlot]:
        """Those whose values are in `weights_map`, which is made here if there is none."""
        candidates = [slot for slot in own if slot.can_offload(self.offload_buffers)]
        if self.weights_map is None:
            self.weights_map = {slot.name: slot.tensor.detach().cpu() for slot in candidates if not slot.tensor.is_meta}
        for slot in candidates:
            if slot.tensor.is_meta and slot.name not in self.weights_map:
                raise ConfigurationError(f"{slot.name} is on the meta device and not in weights_map. Load or add it.")
        return [slot for slot in candidates if slot.name in self.weights_map]

    def _place(self, module: Module, resident: list[TensorSlot], device: Device) -> None:
        for slot in resident:
            if self.tied_params_map and slot.tensor.data_ptr() in self.tied_params_map:
                set_module_tensor_to_device(module, slot.name, device, tied_params_map=self.tied_params_map)
        move((slot, normalize_device(device)) for slot in resident)

    def _manage(
        self, module: Module, names: list[str], label: str, prefetcher: Prefetcher | None = None, block: str = ""
    ) -> None:
        """Serve these tensors, whose slots already hold placeholders."""
        self._names = names
        self._label = label
        self._request = None
        self._prefetcher = prefetcher
        self._release(module)
        if not names:
            return
        if prefetcher:
            self._turn = prefetcher.add(self._current_request(module), block)
        for owner in {_slot(module, name).module for name in names}:
            torch_private.replace_tensor_tables(owner, lambda table: _LendingTable(table, self, module))
        # A pickle of the module holds these four methods by their names.
        self._handles = [
            module.register_load_state_dict_pre_hook(self._before_loading),
            module.register_load_state_dict_post_hook(self._after_loading),
        ]
        if torch_private.has_forward_pre_hooks(module):  # Such as weight_norm's, which runs before this hook.
            self._handles += [
                module.register_forward_pre_hook(self._before_torch_hooks, prepend=True),
                module.register_forward_hook(self._after_torch_hooks, always_call=True),
            ]

    def _release(self, module: Module) -> None:
        """Undo what `_manage` did to the module."""
        while self._handles:
            self._handles.pop().remove()
        for owner in module.modules() if self.place_submodules else [module]:
            torch_private.replace_tensor_tables(owner, _plain_table)

    def _before_loading(self, module: Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        """`load_state_dict` would copy into the placeholders, and report that all keys matched."""
        given = (state.get(prefix + name) for name in self._names)
        self._is_loading = any(isinstance(value, Tensor) and not value.is_meta for value in given)
        if self._is_loading:
            self._load(module)

    def _after_loading(self, module: Module, _: Any) -> None:
        if self._is_loading:
            self._unload(module)

    def _before_torch_hooks(self, module: Module, args: Any) -> None:
        self._load(module)

    def _after_torch_hooks(self, module: Module, args: Any, output: Any) -> None:
        self._unload(module)

    def pre_forward(self, module: Module, /, *args: Any, **kwargs: Any) -> Inputs:
        if self.io_same_device:
            self.input_device = find_device([args, kwargs])
        if self.execution_device is not None:
            args, kwargs = send_inputs(args, kwargs, normalize_device(self.execution_device), self.skip_keys)
        if self.offload:
            self._load(module)
        return args, kwargs

    def post_forward(self, module: Module, output: Any) -> Any:
        if self.offload:
            self._unload(module)
        if self.io_same_device and self.input_device is not None:
            return send(output, self.input_device, self.skip_keys)
        return output

    def _abandon(self, module: Module) -> None:
        self._unload(module)

    def detach_hook(self, module: Module) -> Module:
        self._release(module)
        homes = {name: device for name, device in self.original_devices.items() if device != META}
        for name in self._names:
            slot = _slot(module, name)
            if slot.tensor.is_meta and name in homes:
                source, dtype = offload.locate(self._weights, name)
                value = source if isinstance(source, Tensor) else mapped.read(source, homes[name], dtype)
                slot.put(like(slot.tensor, value.detach().to(homes[name], slot.tensor.dtype)))
        move((slot, homes[slot.name]) for slot in slots(module, self.place_submodules) if slot.name in homes)
        return module

    def _current_request(self, module: Module) -> FetchRequest:
        """What to fetch. Other libraries assign `weights_map` and `execution_device`."""
        device = CPU if self.execution_device is None else normalize_device(self.execution_device)
        request = self._request
        if request is None or request.weights is not self.weights_map or request.device != device:
            request = FetchRequest(self._weights, self._names, device, isinstance(module, torch.nn.Embedding))
            self._request = request
        return request

    def _load(self, module: Module) -> None:
        """Put the weights in their slots, until each call of this has been matched by one of `_unload`."""
        with self._lock:
            # A slot that the user or the fast path has filled is not offloaded.
            empty = [slot for name in self._names if (slot := _slot(module, name)).tensor.is_meta]
            if empty:
                request = self._current_request(module)
                fetched = self._prefetcher.take(self._turn, request) if self._prefetcher else request.fetch()
                loans = [self._loan_for(slot, *fetched[slot.name]) for slot in empty]
                for loan in loans:
                    self._loans.append(loan)
                    loan.slot.put(loan.tensor)
            self._users += 1

    def _loan_for(self, slot: TensorSlot, value: Tensor, dtype: torch.dtype) -> _Loan:
        stand_in = slot.tensor
        if value.shape != stand_in.shape:
            raise ConfigurationError(
                f"{slot.name} of {self._label} has the shape {tuple(stand_in.shape)}, but its offloaded value has "
                f"{tuple(value.shape)}. Resize a model before offloading it."
            )
        if not value.dtype == dtype == stand_in.dtype:
            value = mapped.convert(mapped.convert(value.detach(), dtype), stand_in.dtype)
        tensor = like(stand_in, value)
        if tensor.requires_grad and isinstance(tensor, Parameter) and torch.is_grad_enabled():
            tensor.register_hook(functools.partial(refuse_gradient, slot.name, self._label))
        return _Loan(slot, stand_in, tensor, torch_private.write_count(tensor))

    def _unload(self, module: Module, compare: bool = False) -> None:
        """Match one `_load`. With `compare`, changes are looked for in the values, and not only in torch's count."""
        with self._lock:
            self._users = max(0, self._users - 1)
            if self._users:
                return
            loans = self._loans
            self._loans = []
            # Whoever has assigned `weights_map` during the call has put the new values into it.
            is_reassigned = self._request is not None and self._request.weights is not self.weights_map
            for slot, stand_in, lent, writes in reversed(loans):
                present = slot.tensor
                if present is None:
                    continue
                # Writes through `.data`, and batch norm's to its statistics, are not counted.
                is_uncounted = compare or (slot.module.training and not isinstance(present, Parameter))
                if is_uncounted or is_reassigned or present is not lent or torch_private.write_count(lent) != writes:
                    stand_in = self._take_back(slot.name, present, stand_in, is_stored=is_reassigned)
                slot.put(stand_in)

    def _take_back(self, name: str, tensor: Tensor, stand_in: Tensor, is_stored: bool = False) -> Tensor:
        """Keep a weight that may have changed while it was lent, and return its placeholder."""
        if not is_stored and not tensor.is_meta:
            self._keep_if_changed(name, tensor)
        if (tensor.shape, tensor.dtype) != (stand_in.shape, stand_in.dtype):
            return placeholder(tensor)
        return stand_in.requires_grad_(tensor.requires_grad and isinstance(stand_in, Parameter))

    def _keep_if_changed(self, name: str, tensor: Tensor) -> None:
        weights: Any = self.weights_map
        if same_bits(tensor, weights[name].to(tensor.dtype)):
            return
        dataset, key = offload.origin(weights, name)
        value = tensor.detach().to(CPU, copy=True)
        if isinstance(dataset, offload.OffloadedWeightsLoader):
            dataset.keep(key, value)
        elif isinstance(weights, ChainMap):
            weights[name] = value
        else:
            self.weights_map = ChainMap({name: value}, weights)
            self._request = None
        if self._prefetcher:
            self._prefetcher.forget()


def _slot(module: Module, name: str) -> TensorSlot:
    path, _, attribute = name.rpartition(".")
    return TensorSlot(name, module.get_submodule(path) if path else module, attribute)


def refuse_gradient(name: str, label: str, gradient: Tensor) -> NoReturn:
    """The backward hook of a lent parameter that requires a gradient."""
    raise _LostGradientError(
        f"{name} of {label} is offloaded and requires a gradient, which would be thrown away with the weight. Freeze "
        "the offloaded weights with requires_grad_(False), or keep those that you train on a device."
    )


@pickling.pickled("hook", "module")
class _LendingTable(dict[str, Any]):
    """A module's parameters or buffers, which fetches one that a `forward` reads without calling the module.

    Given a placeholder instead, `linear`, `matmul` and `conv` on the CPU return uninitialised memory.
    """

    def __init__(self, table: dict[str, Any], hook: AlignDevicesHook, module: Module) -> None:
        super().__init__(table.items())
        self.hook = hook
        self.module = module

    def __getitem__(self, name: str) -> Any:
        found = self.get(name, self)
        if found is self:
            raise KeyError(name)
        if found is None or not found.is_meta or (borrowed := BORROWED.get()) is None or not self.hook.offload:
            return found
        while borrowed:  # One module at a time: the caller's variables hold what it still needs.
            give_back = borrowed.pop()
            give_back()
        with self.hook._lock:
            self.hook._load(self.module)
            borrowed.append(functools.partial(self.hook._unload, self.module))
            return self.get(name)


_Lending = _LendingTable  # The name in pickles of release 0.1.0.


def _plain_table(table: dict[str, Any]) -> dict[str, Any]:
    return dict(table.items()) if type(table) is _LendingTable else table


def offloading_hooks(module: Module) -> list[AlignDevicesHook]:
    """Those of the module's own hooks that offload its weights."""
    return [hook for hook in hooks_of(module) if isinstance(hook, AlignDevicesHook) and hook.offload]


def has_offloaded_params(module: Module) -> bool:
    """Ask whether a module's weights are offloaded.

    No other rank takes part.

    Args:
        module: The module. The modules inside it are not asked.

    Returns:
        Whether it has an `AlignDevicesHook` with `offload` set, alone or among other hooks.
    """
    return bool(offloading_hooks(module))


@contextmanager
def align_module_device(module: Module, execution_device: Device | None = None) -> Iterator[None]:
    """Have a module's own weights at hand, whether or not they are offloaded. Changes to them last.

    No other rank takes part.

    Args:
        module: The module. The modules inside it are included only if its hook has `place_submodules`.
        execution_device: Where the weights are meanwhile. By default, where the module runs.

    Yields:
        Nothing. After the `with` block, the weights are where they were before.

    Raises:
        ConfigurationError: `execution_device` is no device.
        DamagedCheckpointError: The file of an offloaded weight is gone, or has changed.
    """
    with ExitStack() as stack:
        for hook in offloading_hooks(module):
            stack.callback(setattr, hook, "execution_device", hook.execution_device)
            if execution_device is not None:
                hook.execution_device = execution_device
            hook._load(module)
            stack.callback(hook._unload, module, compare=True)
        if execution_device is not None:
            for parameter in module.parameters(recurse=False):
                if not parameter.is_meta and parameter.device != normalize_device(execution_device):
                    stack.callback(_relocate, parameter, parameter.device)
                    _relocate(parameter, normalize_device(execution_device))
        yield


def _relocate(parameter: Tensor, device: torch.device) -> None:
    """In place, so that ties and optimizers hold."""
    parameter.data = parameter.data.to(device)


def offloaded_sources(model: Module) -> dict[str, tuple[Mapping[str, Any], str]]:
    """The mapping and the key of each tensor that a hook has offloaded, under each of its names."""
    return {
        join(path, name): (hook._weights, name)
        for path, module in model.named_modules(remove_duplicate=False)
        for hook in offloading_hooks(module)
        for name in hook._names
    }


def get_state_dict_offloaded_model(model: Module) -> dict[str, Any]:
    """Get a model's state dict with real tensors for the offloaded ones.

    No other rank takes part.

    Args:
        model: The model, which is not changed.

    Returns:
        The state dict. Tensors on disk are mapped, and not read. Tied ones share their memory.

    Raises:
        ConfigurationError: A tensor is on the meta device, and no hook holds its value.
    """
    state = model.state_dict(keep_vars=True)
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    sources = offloaded_sources(model)
    values: dict[int, Tensor] = {}
    for name, tensor in tensors.items():
        if tensor.is_meta and name in sources and id(tensor) not in values:
            weights, key = sources[name]
            values[id(tensor)] = weights[key].to(tensor.dtype)
    for name, tensor in tensors.items():
        state[name] = values.get(id(tensor), tensor).detach()
        if state[name].is_meta:
            raise ConfigurationError(f"{name} is on the meta device, and no hook holds its value. Load it first.")
    return state
