"""The hook that brings a module's inputs and offloaded weights to the device on which it runs."""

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
from paceline.bigmodel.hooks import LOANS, Inputs, ModelHook, hooks_of, send, send_inputs
from paceline.bigmodel.prefetch import Prefetcher, Request
from paceline.bigmodel.tensors import (
    CPU,
    META,
    Device,
    Slot,
    TiedParamsMap,
    find_device,
    like,
    normalize_device,
    placeholder,
    same_bits,
    set_module_tensor_to_device,
    slots,
)
from paceline.core import torch_private
from paceline.core.errors import ConfigurationError, PacelineError


class _Lent(NamedTuple):
    """A weight that is in its slot for the time being."""

    slot: Slot
    stand_in: Tensor
    tensor: Tensor
    writes: int


class _LostGradientError(PacelineError, RuntimeError):
    pass


class AlignDevicesHook(ModelHook):
    """Moves the inputs to `execution_device`. With `offload`, the weights are there only during a call.

    Between calls they are in `weights_map`, and the module has tensors on the meta device. `place_submodules` extends
    that to the module's children, and `io_same_device` sends the output back to where the input was.
    """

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
        self.execution_device, self.offload, self.io_same_device = execution_device, offload, io_same_device
        self.weights_map, self.offload_buffers, self.place_submodules = weights_map, offload_buffers, place_submodules
        self.skip_keys, self.tied_params_map = skip_keys, tied_params_map
        self.input_device: torch.device | None = None
        self.original_devices: dict[str, torch.device] = {}
        self._names: list[str] = []
        self._request: Request | None = None
        self._prefetcher: Prefetcher | None = None
        self._turn = 0
        self._label = ""
        self._handles: list[Any] = []
        self._lent: list[_Lent] = []
        self._users = 0
        self._is_loading = False
        self._own_lock = threading.RLock()

    def __repr__(self) -> str:
        names = ("execution_device", "offload", "io_same_device", "offload_buffers", "place_submodules", "skip_keys")
        return f"AlignDevicesHook({', '.join(f'{name}={getattr(self, name)}' for name in names)})"

    def __getstate__(self) -> dict[str, Any]:
        # Addresses mean nothing in a copy. One that is made during a call keeps the weights that it then has.
        return {**vars(self), "_own_lock": None, "_within": None, "tied_params_map": None, "_lent": [], "_users": 0}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _own_lock=threading.RLock())

    @property
    def _weights(self) -> Mapping[str, Any]:
        return {} if self.weights_map is None else self.weights_map

    @property
    def _lock(self) -> Any:
        return self._prefetcher.lock if self._prefetcher else self._own_lock

    def init_hook(self, module: Module) -> Module:
        every = slots(module, self.place_submodules)
        away = [slot for slot in every if self.offload and slot.can_offload(self.offload_buffers)]
        if self.weights_map is None and self.offload:
            self.weights_map = {it.name: it.tensor.detach().cpu() for it in away if not it.tensor.is_meta}
        if absent := [it.name for it in away if it.tensor.is_meta and it.name not in self._weights]:
            raise ConfigurationError(f"{absent[0]} is on the meta device and not in weights_map. Load or add it.")
        away = [it for it in away if it.name in self._weights]
        self.original_devices = {slot.name: slot.tensor.device for slot in every} if self.offload else {}
        if (device := self.execution_device) is not None:
            placed = [it for it in every if not it.tensor.is_meta and it not in away]
            for it in placed:
                if self.tied_params_map and it.tensor.data_ptr() in self.tied_params_map:
                    set_module_tensor_to_device(module, it.name, device, tied_params_map=self.tied_params_map)
            move([(it, normalize_device(device)) for it in placed])
        move([(it, META) for it in away])
        self._manage(module, [it.name for it in away], type(module).__name__)
        return module

    def _manage(
        self, module: Module, names: list[str], label: str, prefetcher: Prefetcher | None = None, block: str = ""
    ) -> None:
        """Serve these tensors, whose slots already hold stand-ins."""
        self._names, self._label, self._request, self._prefetcher = names, label, None, prefetcher
        self._release(module)
        if not names:
            return
        if prefetcher:
            self._turn = prefetcher.add(self._wanted(module), block)
        for owner in {_slot(module, name).module for name in names}:
            torch_private.replace_tensor_tables(owner, lambda table: _Lending(table, self, module))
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
        """Leave no trace on the module."""
        while self._handles:
            self._handles.pop().remove()
        for owner in module.modules() if self.place_submodules else [module]:
            torch_private.replace_tensor_tables(owner, lambda it: dict(it.items()) if type(it) is _Lending else it)

    def _before_loading(self, module: Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        """`load_state_dict` would copy into the stand-ins, and report that all keys matched."""
        given = (state.get(prefix + name) for name in self._names)
        self._is_loading = any(isinstance(it, Tensor) and not it.is_meta for it in given)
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
        for name in self._names:
            slot, home = _slot(module, name), self.original_devices[name]
            if slot.tensor.is_meta and home != META:
                source, dtype = offload.locate(self._weights, name)
                value = source if isinstance(source, Tensor) else mapped.read(source, home, dtype)
                slot.put(like(slot.tensor, value.detach().to(home, slot.tensor.dtype)))
        move([(it, self.original_devices.get(it.name, META)) for it in slots(module, self.place_submodules)], META)
        return module

    def _wanted(self, module: Module) -> Request:
        """What to fetch. Other libraries assign `weights_map` and `execution_device`."""
        device = CPU if self.execution_device is None else normalize_device(self.execution_device)
        request = self._request
        if request is None or request.weights is not self.weights_map or request.device != device:
            request = self._request = Request(
                self._weights, self._names, device, isinstance(module, torch.nn.Embedding)
            )
        return request

    def _load(self, module: Module) -> None:
        """Put the weights in their slots, until each call of this has been matched by one of `_unload`."""
        with self._lock:
            # A slot that the user or a shortcut has filled is not offloaded.
            places = [it for name in self._names if (it := _slot(module, name)).tensor.is_meta]
            if places:
                request = self._wanted(module)
                fetched = self._prefetcher.take(self._turn, request) if self._prefetcher else request.fetch()
                for lent in [self._lend(it, *fetched[it.name]) for it in places]:
                    self._lent.append(lent)
                    lent.slot.put(lent.tensor)
            self._users += 1

    def _lend(self, slot: Slot, value: Tensor, dtype: torch.dtype) -> _Lent:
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
        return _Lent(slot, stand_in, tensor, torch_private.write_count(tensor))

    def _unload(self, module: Module, compare: bool = False) -> None:
        with self._lock:
            self._users = max(0, self._users - 1)
            if self._users:
                return
            lent, self._lent = self._lent, []
            is_reassigned = self._request is not None and self._request.weights is not self.weights_map
            for slot, stand_in, tensor, writes in reversed(lent):
                now = slot.tensor
                if now is None:
                    continue
                # Writes through `.data`, and batch norm's to its statistics, are not counted.
                unsure = compare or (slot.module.training and not isinstance(now, Parameter))
                if unsure or is_reassigned or now is not tensor or torch_private.write_count(now) != writes:
                    stand_in = self._take_back(slot.name, now, stand_in, is_stored=is_reassigned)
                slot.put(stand_in)

    def _take_back(self, name: str, tensor: Tensor, stand_in: Tensor, is_stored: bool = False) -> Tensor:
        """Save a weight that may have changed while it was lent, and return what is to stand in for it."""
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


def _slot(module: Module, name: str) -> Slot:
    path, _, attribute = name.rpartition(".")
    return Slot(name, module.get_submodule(path) if path else module, attribute)


def refuse_gradient(name: str, label: str, gradient: Tensor) -> NoReturn:
    raise _LostGradientError(
        f"{name} of {label} is offloaded and requires a gradient, which would be thrown away with the weight. Freeze "
        "the offloaded weights with requires_grad_(False), or keep those that you train on a device."
    )


class _Lending(dict[str, Any]):
    """A module's parameters or buffers, which fetches one that a `forward` reads without calling the module.

    Given a stand-in instead, `linear`, `matmul` and `conv` on the CPU return uninitialised memory.
    """

    def __init__(self, table: dict[str, Any], hook: AlignDevicesHook, module: Module) -> None:
        super().__init__(table.items())
        self.hook, self.module = hook, module

    def __getitem__(self, name: str) -> Any:
        found = self.get(name, self)
        if found is self:
            raise KeyError(name)
        if found is None or not found.is_meta or (loans := LOANS.get()) is None or not self.hook.offload:
            return found
        while loans:  # One module at a time: the caller's variables hold what it still needs.
            loans.pop()()
        with self.hook._lock:
            self.hook._load(self.module)
            loans.append(functools.partial(self.hook._unload, self.module))
            return self.get(name)


def move(moves: Iterable[tuple[Slot, torch.device]], skip: torch.device | None = None) -> None:
    """Move tensors so that those that are tied, and go to the same device, stay tied. Stand-ins stay as they are."""
    done: dict[tuple[int, torch.device], Tensor] = {}
    for slot, old, device in [(slot, id(slot.tensor), device) for slot, device in moves]:
        if (old, device) not in done:
            tensor = slot.tensor
            if tensor.is_meta or device in (tensor.device, skip):
                continue
            if device == META:
                done[old, device] = placeholder(tensor)
            else:
                packs = type(tensor).to is not Tensor.to  # Quantised classes convert their data as they move.
                done[old, device] = tensor.to(device) if packs else like(tensor, tensor.detach().to(device))
        slot.put(done[old, device])


def offloading_hooks(module: Module) -> list[AlignDevicesHook]:
    return [hook for hook in hooks_of(module) if isinstance(hook, AlignDevicesHook) and hook.offload]


def has_offloaded_params(module: Module) -> bool:
    """Whether this module's own hook offloads its weights."""
    return bool(offloading_hooks(module))


@contextmanager
def align_module_device(module: Module, execution_device: Device | None = None) -> Iterator[None]:
    """The module's own weights are real in this block, and on `execution_device` if given. Changes to them last."""
    with ExitStack() as stack:
        for hook in offloading_hooks(module):
            stack.callback(setattr, hook, "execution_device", hook.execution_device)
            hook.execution_device = hook.execution_device if execution_device is None else execution_device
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
        f"{path}.{name}" if path else name: (hook._weights, name)
        for path, module in model.named_modules(remove_duplicate=False)
        for hook in offloading_hooks(module)
        for name in hook._names
    }


def get_state_dict_offloaded_model(model: Module) -> dict[str, Any]:
    """The state dict with real tensors for the offloaded ones. Those on disk are mapped, and tied ones stay tied."""
    state, sources = model.state_dict(keep_vars=True), offloaded_sources(model)
    values: dict[int, Tensor] = {}
    for name, tensor in state.items():
        if isinstance(tensor, Tensor) and tensor.is_meta and name in sources and id(tensor) not in values:
            weights, key = sources[name]
            values[id(tensor)] = weights[key].to(tensor.dtype)
    found = {name: values.get(id(it), it).detach() if isinstance(it, Tensor) else it for name, it in state.items()}
    if empty := [name for name, it in found.items() if isinstance(it, Tensor) and it.is_meta]:
        raise ConfigurationError(f"{empty[0]} is on the meta device, and no hook holds its value. Load it first.")
    state.update(found)
    return state
