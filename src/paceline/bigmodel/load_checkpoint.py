"""Loading a checkpoint into a model, one tensor at a time.

1. A `LoadPlan` reads the files' headers, and matches their tensors with the model's slots.
2. Its checks refuse names that do not match, and a model that could not be dispatched.
3. `run` writes what has to be copied to the offload folder, and only then fills the slots.

So a checkpoint that is refused, or a disk that is full, leaves the model as it was.

A tensor that is offloaded already stays so, unless a device map places it. Its hook gets the new value.
"""

import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from paceline.bigmodel import device_map as maps, formats, mapped, offload, reloading
from paceline.bigmodel.align import offloaded_sources
from paceline.bigmodel.device_map import DISK, DeviceMap, Place
from paceline.bigmodel.dotted_names import abridged, parent
from paceline.bigmodel.mapped import Source, TensorInFile
from paceline.bigmodel.sizes import dtype_name, torch_dtype
from paceline.bigmodel.tensors import CPU, META, TensorSlot, every_name, like, placeholder, same_bits, slots
from paceline.bigmodel.ties import aliases, check_tied_parameters_on_same_device, find_tied_parameters, retie_parameters
from paceline.config.options import StrPath
from paceline.core import checks, dtensor
from paceline.core.errors import (
    CheckpointError,
    CheckpointWarning,
    ConfigurationError,
    PacelineError,
    ResumeError,
    warn,
)


@dataclass(frozen=True, slots=True)
class _TensorLoad:
    """One tensor of the checkpoint, and the slots on one device that get it."""

    key: str
    slots: list[TensorSlot]
    place: Place | None
    """None leaves a real tensor where it is."""
    dtype: torch.dtype


class LoadPlan:
    """A checkpoint, matched with a model. Only `run` changes anything."""

    def __init__(
        self,
        model: Module,
        checkpoint: StrPath,
        device_map: DeviceMap | None = None,
        folder: StrPath | None = None,
        dtype: torch.dtype | str | None = None,
        offload_buffers: bool = False,
        keep_in_fp32: Collection[str] = (),
        apart: Collection[str] = (),
    ) -> None:
        """The caller fills the slots whose names are `apart`, and uses the checkpoint's tensors whose keys are."""
        _check_model(model, device_map)
        self._model = model
        self._checkpoint = checkpoint
        self._device_map = device_map or {}
        self._folder = folder
        self._dtype = None if dtype is None else torch_dtype(dtype)
        self._offload_buffers = offload_buffers
        self._keep_in_fp32 = keep_in_fp32
        self._apart = apart
        self._offloaded = offloaded_sources(model)
        self._contents, self._files = formats.read_checkpoint(checkpoint)
        tied = aliases(model)
        self._unexpected = [key for key in self._contents if key not in tied and key not in apart]
        self._loads, self._missing = self._match(tied)
        if folder is None:
            self._check_nothing_is_copied()

    def _match(self, tied: dict[str, list[str]]) -> tuple[list[_TensorLoad], list[TensorSlot]]:
        """What to load, and the slots of the state dict for which the checkpoint has nothing."""
        loads: dict[tuple[str, Place | None], _TensorLoad] = {}
        missing = []
        for slot in slots(self._model):
            if slot.name in self._apart:
                continue
            if keys := [key for key in tied[slot.name] if key in self._contents]:
                dtype = self._dtype_for(slot, self._checked_source(keys, slot))
                place = self._place_for(slot)
                load = loads.setdefault((keys[0], place), _TensorLoad(keys[0], [], place, dtype))
                load.slots.append(slot)
            elif slot.is_saved:
                missing.append(slot)
        return list(loads.values()), missing

    def _place_for(self, slot: TensorSlot) -> Place | None:
        place = maps.place_of(self._device_map, slot.name)
        if place is None and slot.tensor.is_meta and slot.name in self._offloaded:
            return META
        if (place == DISK and not slot.can_offload(self._offload_buffers)) or (place is None and slot.tensor.is_meta):
            return CPU
        return place

    def _dtype_for(self, slot: TensorSlot, source: Source) -> torch.dtype:
        if self._dtype is None or not (source.dtype.is_floating_point and slot.tensor.is_floating_point()):
            return slot.tensor.dtype
        if self._dtype == torch.float16 and any(f".{module}." in f".{slot.name}." for module in self._keep_in_fp32):
            return torch.float32
        return self._dtype

    def _checked_source(self, keys: list[str], slot: TensorSlot) -> Source:
        """The first of the checkpoint's tensors that are tied to this slot."""
        first: Source = self._contents[keys[0]]
        for key in keys:
            source = self._contents[key]
            if not isinstance(source, TensorInFile | Tensor) or (isinstance(source, Tensor) and source.is_meta):
                raise CheckpointError(f"{key} in {self._files[key]} is not a tensor with data. Save real weights.")
            if tuple(source.shape) != slot.tensor.shape:
                raise ResumeError(
                    f"{key} has the shape {tuple(source.shape)} in {self._files[key]}, but {tuple(slot.tensor.shape)} "
                    "in the model. Build the model with the checkpoint's configuration."
                )
            if key != keys[0] and key == slot.name and not _equal(first, source):
                raise ResumeError(
                    f"The model ties {keys[0]} and {key}, but {self._files[key]} has different values for them. "
                    "Build the model without that tie."
                )
        return first

    def _is_read_in_place(self, load: _TensorLoad) -> bool:
        return self._files[load.key].suffix == ".safetensors"

    def _check_nothing_is_copied(self) -> None:
        if copied := [load.key for load in self._loads if load.place == DISK and not self._is_read_in_place(load)]:
            raise ConfigurationError(
                f"{abridged(copied)} in {self._files[copied[0]]} must be copied to be read from disk. Pass "
                "offload_folder, or save the checkpoint as safetensors."
            )

    @property
    def uses_disk(self) -> bool:
        """Whether any of the checkpoint's tensors is left on disk."""
        return any(load.place == DISK for load in self._loads)

    def check_names(self, strict: bool, must_run: bool) -> None:
        """Refuse or warn of names that only one side has. A model that `must_run` can lack no value."""
        without_value = [slot.name for slot in self._missing if must_run and slot.tensor.is_meta]
        faults = []
        if missing := without_value or [slot.name for slot in self._missing]:
            faults.append(f"lacks {abridged(missing)}")
        if unknown := self._unknown_keys():
            faults.append(f"has {abridged(unknown)}, which the model does not")
        if not faults:
            return
        message = f"{self._checkpoint} {', and '.join(faults)}."
        if strict or without_value or not (self._loads or self._apart):
            raise ResumeError(f"{message} Build the model as it was saved, or rename the checkpoint's tensors.")
        warn(f"{message} The rest is loaded.", CheckpointWarning)

    def _unknown_keys(self) -> list[str]:
        """A state dict can hold more than parameters and buffers."""
        known = self._model.state_dict() if self._unexpected else {}
        return [str(key) for key in self._unexpected if key not in known]

    def check_dispatch(self) -> None:
        """Refuse now what `dispatch_model` would refuse after the load."""
        unsaved = [slot.name for slot in slots(self._model) if slot.tensor.is_meta and not slot.is_saved]
        if lost := [name for name in unsaved if name not in self._contents]:
            raise ConfigurationError(
                f"No checkpoint holds the buffers {abridged(lost)}, which are on the meta device. Build the model "
                "under init_empty_weights(include_buffers=False)."
            )
        to_write = [slot.name for slot in self._missing if self._place_for(slot) == DISK]
        if to_write and self._folder is None:
            raise ConfigurationError(
                f"{abridged(to_write)} are not in {self._checkpoint}, and must be written to disk. Pass offload_folder."
            )

    def state_dict(self) -> dict[str, Tensor]:
        """The checkpoint's tensors under each of the model's names for them, and in its dtypes."""
        keys = {id(slot.tensor): load.key for load in self._loads for slot in load.slots}
        saved = self._model.state_dict()
        return {
            name: mapped.view(self._contents[keys[id(tensor)]]).to(tensor.dtype)
            for name, tensor in every_name(self._model)
            if id(tensor) in keys and name in saved
        }

    def run(self) -> offload.Index:
        """Load, and return the index of what is left on disk."""
        index: offload.Index = {}
        for load in self._loads:
            if load.place == DISK:
                entry = self._leave_on_disk(load)
                index.update({slot.name: dict(entry) for slot in load.slots})
        if self._offloaded:
            self._hand_to_hooks(index)
        for load in self._loads:
            self._fill(load)
        for key in self._unexpected:
            if isinstance(key, str) and key.endswith("_extra_state") and key in self._model.state_dict():
                self._model.get_submodule(parent(key)).set_extra_state(_value(self._contents[key]))
        return index

    def _hand_to_hooks(self, index: offload.Index) -> None:
        in_memory = reloading.values_that_stay(self._model, {slot.name for load in self._loads for slot in load.slots})
        on_disk = dict(index)
        for load in self._loads:
            names = [slot.name for slot in load.slots if slot.name in self._offloaded]
            if not names or load.place != META:
                continue
            if self._is_read_in_place(load) and reloading.lies_on_disk(*self._offloaded[names[0]]):
                on_disk |= dict.fromkeys(names, self._leave_on_disk(load))
            else:
                in_memory |= dict.fromkeys(names, mapped.read(self._contents[load.key], CPU, load.dtype))
        reloading.serve(self._model, in_memory, on_disk, self._folder)

    def _leave_on_disk(self, load: _TensorLoad) -> dict[str, Any]:
        """The tensor's entry for the index, after copying it to the folder if need be."""
        source = self._contents[load.key]
        if not self._is_read_in_place(load):
            assert self._folder is not None
            name = load.slots[0].name
            return offload.write_weight(source, name, self._folder, load.dtype) | {"weight_name": name}
        return {
            "safetensors_file": os.path.abspath(self._files[load.key]),
            "weight_name": load.key,
            "as_loaded": offload.stamp(self._files[load.key]),
            "dtype": dtype_name(load.dtype),
            "shape": list(source.shape),
        }

    def _fill(self, load: _TensorLoad) -> None:
        source = self._contents[load.key]
        old_tensors = [slot.tensor for slot in load.slots]
        first = old_tensors[0]
        device = load.place if isinstance(load.place, torch.device) else first.device
        if load.place in (DISK, META):
            new_tensors = {id(old): placeholder(old, load.dtype) for old in old_tensors}
        elif (first.device, first.dtype) == (device, load.dtype):
            mapped.read_into(first, source)  # In place, so that an optimizer keeps its parameter.
            return
        else:
            value = mapped.read(source, device, load.dtype)
            new_tensors = {id(old): like(old, value) for old in old_tensors}
        for slot, old in zip(load.slots, old_tensors, strict=True):
            slot.put(new_tensors[id(old)])


def _check_model(model: Module, device_map: DeviceMap | None) -> None:
    checks.instance("model", model, Module)
    if device_map is not None:
        maps.check_devices(device_map)
        maps.check_device_map(model, device_map)
        check_tied_parameters_on_same_device(find_tied_parameters(model), device_map)


def _value(content: Any) -> Any:
    return mapped.read(content, CPU, content.dtype) if isinstance(content, TensorInFile) else content


def _equal(first: Source, second: Source) -> bool:
    if isinstance(first, TensorInFile) and isinstance(second, TensorInFile):
        if first == second:
            return True
        if first.dtype == second.dtype and first.strides is None and second.strides is None:
            pairs = zip(first.pieces(), second.pieces(), strict=True)
            return all(same_bits(piece.view(), other.view()) for piece, other in pairs)
    return same_bits(mapped.view(first), mapped.view(second).to(first.dtype))


def load_checkpoint_in_model(
    model: Module,
    checkpoint: StrPath,
    device_map: DeviceMap | None = None,
    offload_folder: StrPath | None = None,
    dtype: torch.dtype | str | None = None,
    offload_state_dict: bool = False,
    offload_buffers: bool = False,
    keep_in_fp32_modules: Collection[str] | None = None,
    offload_8bit_bnb: bool = False,
    strict: bool = False,
    full_state_dict: bool = True,
    broadcast_from_rank0: bool = False,
) -> None:
    """Load a checkpoint into a model, which may be empty. With a `device_map`, `dispatch_model` then makes it run.

    Every rank must call this if `broadcast_from_rank0` is set or the model is sharded. Otherwise no other rank takes
    part. After any of the errors below, the model is as it was.

    Args:
        model: The model, which is changed in place.
        checkpoint: A safetensors or `.bin` file, the index of a sharded checkpoint, or a folder with either.
        device_map: From names of modules or tensors to a GPU's number, a device or `"disk"`. By default, real tensors
            stay where they are, empty ones go to the CPU, and offloaded ones stay offloaded. Those on disk are then
            read from the checkpoint if it is safetensors, and are otherwise held in the CPU's memory.
        offload_folder: Needed if the map uses the disk. It gets an index for `dispatch_model`, and copies of the
            weights that are not in safetensors files.
        dtype: The dtype for floating-point tensors. By default they keep the model's.
        offload_state_dict: Ignored: no shard is ever in memory as a whole.
        offload_buffers: Also leave the buffers of the parts on `"disk"` there. Otherwise they go to the CPU.
        keep_in_fp32_modules: The names of modules, such as `"norm"`, that get float32 if `dtype` is float16.
        offload_8bit_bnb: Not implemented, and must be `False`.
        strict: Refuse names that only the checkpoint or only the model has. Otherwise they give a `CheckpointWarning`.
        full_state_dict: For a sharded model, whether the checkpoint holds unsharded tensors.
        broadcast_from_rank0: Only rank 0 reads the checkpoint, and sends it to the others. As with a sharded model,
            there can be no `device_map` and no `dtype`.

    Raises:
        ConfigurationError: An argument is not valid, or `offload_folder` is needed.
        CheckpointError: A file is missing or damaged. `ResumeError` if the checkpoint does not fit the model.
    """
    checks.unsupported(offload_8bit_bnb=offload_8bit_bnb)
    checks.instance("model", model, Module)
    if broadcast_from_rank0 or any(map(dtensor.is_sharded, model.parameters())):
        if device_map is not None or dtype is not None:
            raise ConfigurationError("A broadcast or sharded load takes no device_map and no dtype. Leave them out.")
        if offloaded_sources(model):
            raise ConfigurationError("This model has offloaded weights. Load it without broadcast_from_rank0.")
        _load_on_all_ranks(model, checkpoint, strict, full_state_dict, broadcast_from_rank0)
        return
    plan = LoadPlan(model, checkpoint, device_map, offload_folder, dtype, offload_buffers, keep_in_fp32_modules or ())
    if offload_folder is None and plan.uses_disk:
        raise ConfigurationError(
            "The device map uses the disk. Pass offload_folder, where dispatch_model will find the index, "
            "or call load_checkpoint_and_dispatch."
        )
    plan.check_names(strict, must_run=False)
    index = plan.run()
    if offload_folder is not None:
        offload.save_offload_index(index, offload_folder)


def _load_on_all_ranks(
    model: Module, checkpoint: StrPath, strict: bool, full_state_dict: bool, broadcast: bool
) -> None:
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    if not dist.is_initialized():
        raise ConfigurationError("broadcast_from_rank0 needs a process group. Create the Accelerator first.")
    state: dict[str, Any] = {}
    fault: list[PacelineError | None] = [None]
    if not broadcast or dist.get_rank() == 0:
        try:
            plan = LoadPlan(model, checkpoint)
            plan.check_names(strict, must_run=True)
            state = plan.state_dict()
        except PacelineError as error:
            fault = [error]
    if broadcast:  # The other ranks would wait for tensors that never come.
        dist.broadcast_object_list(fault, src=0)
    if fault[0] is not None:
        raise fault[0]
    ties = find_tied_parameters(model)
    options = StateDictOptions(full_state_dict=full_state_dict, strict=False, broadcast_from_rank0=broadcast)
    set_model_state_dict(model, state, options=options)
    retie_parameters(model, ties)
