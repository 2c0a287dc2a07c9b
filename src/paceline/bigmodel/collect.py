"""Finding the values of a model's tensors before it is dispatched.

A tensor that is to be offloaded, or is on the meta device, takes its value from the first of these that has it, under
its own name or a tied one:

1. The user's `state_dict` or `offload_index`.
2. The tensor itself, if it is real.
3. The hook of an earlier dispatch, if neither argument of 1 is given.
4. The index in the offload folder. That comes last, because it may be another model's.

Every tensor is looked for before a file is written or a slot is filled, so a model that is refused has not changed.
"""

from collections import ChainMap
from collections.abc import Container, Mapping

from torch import Tensor
from torch.nn import Module

from paceline.bigmodel import mapped, offload
from paceline.bigmodel.align import offloaded_sources
from paceline.bigmodel.device_map import DISK, DeviceMap, ExecutionMap, place_of
from paceline.bigmodel.dotted_names import abridged
from paceline.bigmodel.offload import Index, OffloadedWeightsLoader
from paceline.bigmodel.tensors import CPU, META, TensorSlot, like, slots
from paceline.bigmodel.ties import aliases
from paceline.config.options import StrPath
from paceline.core.errors import ConfigurationError, ResumeError


def collect_weights(
    model: Module,
    device_map: DeviceMap,
    execution: ExecutionMap,
    state_dict: Mapping[str, Tensor] | None,
    folder: StrPath | None,
    index: Index | None,
) -> OffloadedWeightsLoader:
    """Find or store the value of each tensor that is to be offloaded, and fill the empty slots of the others."""
    search = _WeightSearch(model, device_map, execution, state_dict, folder, index)
    search.run()
    if search.absent:
        raise ConfigurationError(
            f"There is no value for {abridged(search.absent)}, on the meta device. Load a checkpoint that has them, or "
            "pass the offload_dir or offload_index where they are. A buffer that is not saved needs "
            "include_buffers=False."
        )
    written = _write(search.to_write, search.tied, folder)
    weights = OffloadedWeightsLoader(_merged(search.in_memory, state_dict), folder, search.on_disk | written)
    weights.aliases = search.tied
    for name in weights.index:  # Now, so that files that are replaced later are noticed.
        weights.locate(name)
    _fill(search.to_fill, weights)
    return weights


class _WeightSearch:
    """Sorts a model's tensors by where their values are. It changes nothing."""

    def __init__(
        self,
        model: Module,
        device_map: DeviceMap,
        execution: ExecutionMap,
        state_dict: Mapping[str, Tensor] | None,
        folder: StrPath | None,
        index: Index | None,
    ) -> None:
        self.tied = aliases(model)
        self.in_memory: dict[str, Tensor] = {}
        """Without those that `state_dict` has under the same name."""
        self.on_disk: Index = {}
        self.to_write: dict[str, Tensor] = {}
        self.to_fill: list[TensorSlot] = []
        """The slots that hold no value, and are not to be offloaded."""
        self.absent: list[str] = []

        self._device_map = device_map
        self._slots = slots(model)
        self._offloaded = {slot.name for slot in self._slots if execution.offloads(slot)}
        self._resident = {
            name for slot in self._slots if slot.name not in self._offloaded for name in self.tied[slot.name]
        }
        self._given = OffloadedWeightsLoader({} if state_dict is None else state_dict, folder, index or None)
        self._explicit = {*self._given.state_dict, *(index or ())}
        self._earlier = {} if index or state_dict else offloaded_sources(model)

    def run(self) -> None:
        for slot in self._slots:
            if slot.tensor.is_meta:
                self._find_for_empty(slot)
            elif slot.name in self._offloaded and not self._take_given(slot, self._explicit):
                self._take(slot.name, slot.tensor)

    def _find_for_empty(self, slot: TensorSlot) -> None:
        if slot.name in self._earlier:
            weights, key = self._earlier[slot.name]
            is_found = self._take(slot.name, weights[key])
        else:
            is_found = self._take_given(slot, self._given)
        if is_found and slot.name not in self._offloaded:
            self.to_fill.append(slot)
        elif not is_found and place_of(self._device_map, slot.name) != META:
            self.absent.append(slot.name)

    def _take_given(self, slot: TensorSlot, keys: Container[str]) -> bool:
        """Use the value that the arguments or the folder have under one of `keys`. Returns whether there is one."""
        key = next((name for name in (slot.name, *self.tied[slot.name]) if name in keys), None)
        if key is None:
            return False
        if key not in self._given.state_dict:
            _check_shape(self._given, key, slot)
            self.on_disk[slot.name] = {"weight_name": key, **self._given.index[key]}
        elif key != slot.name:
            self.in_memory[slot.name] = self._given[key]
        return True

    def _take(self, name: str, tensor: Tensor) -> bool:
        """Use this tensor as the value. Returns whether it holds any."""
        if tensor.is_meta:
            return False
        # One that is tied to a resident tensor is in memory anyway.
        if name not in self._resident and place_of(self._device_map, name) == DISK:
            self.to_write[name] = tensor
        else:
            copies = (self.in_memory[tied_name] for tied_name in self.tied[name] if tied_name in self.in_memory)
            self.in_memory[name] = next(copies, tensor).detach().cpu()
        return True


def _check_shape(weights: OffloadedWeightsLoader, key: str, slot: TensorSlot) -> None:
    source, _ = weights.locate(key)
    if not isinstance(source, Tensor) and source.shape != slot.tensor.shape:
        raise ResumeError(
            f"{slot.name} has the shape {source.shape} in {source.file.path}, but {tuple(slot.tensor.shape)} in the "
            "model. Use the offload folder or index that was made for this model."
        )


def _write(tensors: dict[str, Tensor], tied: Mapping[str, list[str]], folder: StrPath | None) -> Index:
    """Add the tensors to the offload folder, tied ones in one file, and return their entries."""
    if not tensors:
        return {}
    if folder is None:
        raise ConfigurationError(f"{abridged(tensors)} must be written to disk. Pass offload_dir.")
    index: Index = {}
    for name, tensor in tensors.items():
        entry = next((index[tied_name] for tied_name in tied[name] if tied_name in index), None)
        index[name] = entry or offload.write_weight(tensor, name, folder, tensor.dtype) | {"weight_name": name}
    offload.save_offload_index(index, folder)
    return index


def _merged(found: dict[str, Tensor], given: Mapping[str, Tensor] | None) -> Mapping[str, Tensor]:
    """A mapping of the user's own may load on demand, and so is not read here."""
    if isinstance(given, dict | None):
        return {**(given or {}), **found}
    return ChainMap(found, given)  # type: ignore[arg-type]


def _fill(empty: list[TensorSlot], weights: OffloadedWeightsLoader) -> None:
    """Read these slots' values onto the CPU. Slots that shared a tensor share the new one."""
    placeholders = [slot.tensor for slot in empty]
    filled: dict[int, Tensor] = {}
    for slot, old in zip(empty, placeholders, strict=True):
        if id(old) not in filled:
            source, _ = weights.locate(slot.name)
            filled[id(old)] = like(old, mapped.read(source, CPU, old.dtype))
        slot.put(filled[id(old)])
