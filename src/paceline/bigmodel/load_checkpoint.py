"""Loading a checkpoint into a model, one tensor at a time. Everything is checked before the first is touched."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from paceline.bigmodel import device_map as maps
from paceline.bigmodel import formats, mapped, offload
from paceline.bigmodel.align import offloaded_sources
from paceline.bigmodel.device_map import DISK, DeviceMap, some
from paceline.bigmodel.mapped import Source, Stored
from paceline.bigmodel.sizes import dtype_name, torch_dtype
from paceline.bigmodel.tensors import CPU, META, Slot, every_name, like, placeholder, same_bits, slots
from paceline.bigmodel.ties import aliases, check_tied_parameters_on_same_device, find_tied_parameters, retie_parameters
from paceline.config.options import StrPath
from paceline.core import checks
from paceline.core.errors import (
    CheckpointError,
    ConfigurationError,
    ConfigurationWarning,
    PacelineError,
    ResumeError,
    warn,
)


@dataclass(frozen=True, slots=True)
class Step:
    """One tensor of the checkpoint, and the slots on one device that get it."""

    key: str
    slots: list[Slot]
    place: torch.device | str | None
    """None leaves a real tensor where it is."""
    dtype: torch.dtype


class Plan:
    """A checkpoint, matched with a model."""

    def __init__(
        self,
        model: Module,
        checkpoint: StrPath,
        device_map: DeviceMap | None,
        folder: StrPath | None,
        dtype: torch.dtype | str | None,
        offload_buffers: bool,
        keep_in_fp32: Collection[str] = (),
    ) -> None:
        if offloaded_sources(checks.instance("model", model, Module)):
            raise ConfigurationError(
                "This model already has offloaded weights. Call remove_hook_from_submodules(model), or build it anew."
            )
        if device_map is not None:
            maps.check_devices(device_map)
            maps.check_device_map(model, device_map)
            check_tied_parameters_on_same_device(find_tied_parameters(model), device_map)
        cast = None if dtype is None else torch_dtype(dtype)
        self.model, self.checkpoint, self.folder = model, checkpoint, folder
        self.contents, self.files = formats.read_checkpoint(checkpoint)
        tied = aliases(model)
        self.unexpected = [key for key in self.contents if key not in tied]
        self.missing: list[Slot] = []
        steps: dict[object, Step] = {}
        for slot in slots(model):
            keys = [key for key in tied[slot.name] if key in self.contents]
            if not keys:
                self.missing += [slot] * slot.is_saved
                continue
            source = self._checked(keys, slot)
            device = None if device_map is None else maps.lookup(device_map, slot.name)
            place = None if device is None else maps.place(device)
            if (place == DISK and not slot.can_offload(offload_buffers)) or (place is None and slot.tensor.is_meta):
                place = CPU
            wanted = slot.tensor.dtype
            if cast is not None and source.dtype.is_floating_point and wanted.is_floating_point:
                is_kept = cast == torch.float16 and any(f".{it}." in f".{slot.name}." for it in keep_in_fp32)
                wanted = torch.float32 if is_kept else cast
            steps.setdefault((keys[0], place), Step(keys[0], [], place, wanted)).slots.append(slot)
        self.steps = list(steps.values())
        if folder is None and (copied := [it.key for it in self.steps if it.place == DISK and not self._lies(it)]):
            raise ConfigurationError(
                f"{some(copied)} in {self.files[copied[0]]} must be copied to be read from disk. Pass offload_folder, "
                "or save the checkpoint as safetensors."
            )

    def _checked(self, keys: list[str], slot: Slot) -> Source:
        first: Source = self.contents[keys[0]]
        for key in keys:
            source = self.contents[key]
            if not isinstance(source, Stored | Tensor) or (isinstance(source, Tensor) and source.is_meta):
                raise CheckpointError(f"{key} in {self.files[key]} is not a tensor with data. Save real weights.")
            if tuple(source.shape) != slot.tensor.shape:
                raise ResumeError(
                    f"{key} has the shape {tuple(source.shape)} in {self.files[key]}, but {tuple(slot.tensor.shape)} "
                    "in the model. Build the model with the checkpoint's configuration."
                )
            if key != keys[0] and key == slot.name and not _equal(first, source):
                raise ResumeError(
                    f"The model ties {keys[0]} and {key}, but {self.files[key]} has different values for them. "
                    "Build the model without that tie."
                )
        return first

    def _lies(self, step: Step) -> bool:
        return self.files[step.key].suffix == ".safetensors"

    def check_names(self, strict: bool, must_run: bool) -> None:
        """Refuse or warn of names that only one side has. A model that is to run can lack no value."""
        extra = set(self.model.state_dict()) if self.unexpected else set()
        unexpected = [key for key in self.unexpected if key not in extra]
        empty = [it.name for it in self.missing if it.tensor.is_meta]
        missing = empty if must_run and empty else [it.name for it in self.missing]
        faults = [f"lacks {some(missing)}"] * bool(missing)
        faults += [f"has {some(list(map(str, unexpected)))}, which the model does not"] * bool(unexpected)
        if not faults:
            return
        message = f"{self.checkpoint} {', and '.join(faults)}."
        if strict or (must_run and empty) or not self.steps:
            raise ResumeError(f"{message} Build the model as it was saved, or rename the checkpoint's tensors.")
        warn(f"{message} The rest is loaded.", ConfigurationWarning)

    def run(self) -> offload.Index:
        """Load, and return the index of what is left on disk."""
        index: offload.Index = {}
        for step in self.steps:  # Files first: a full disk then leaves the model as it was.
            if step.place == DISK:
                entry = self._leave_on_disk(step)
                index.update({slot.name: dict(entry) for slot in step.slots})
        for step in self.steps:
            self._fill(step)
        for key in self.unexpected:
            if isinstance(key, str) and key.endswith("_extra_state") and key in self.model.state_dict():
                self.model.get_submodule(key.rpartition(".")[0]).set_extra_state(_value(self.contents[key]))
        return index

    def _leave_on_disk(self, step: Step) -> dict[str, Any]:
        source, name = self.contents[step.key], step.slots[0].name
        if not self._lies(step):
            return {**offload.write_weight(source, name, self.folder or "", step.dtype), "weight_name": name}
        return {
            "safetensors_file": os.path.abspath(self.files[step.key]),
            "weight_name": step.key,
            "as_loaded": offload.stamp(self.files[step.key]),
            "dtype": dtype_name(step.dtype),
            "shape": list(source.shape),
        }

    def _fill(self, step: Step) -> None:
        source, first = self.contents[step.key], step.slots[0].tensor
        device = step.place if isinstance(step.place, torch.device) else first.device
        is_away = step.place in (DISK, META)
        if not is_away and (first.device, first.dtype) == (device, step.dtype):
            value = mapped.read_into(first, source)  # In place, so that an optimizer keeps its parameter.
        else:
            value = first if is_away else mapped.read(source, device, step.dtype)
        made: dict[int, Tensor] = {}
        for slot, old in [(slot, slot.tensor) for slot in step.slots]:
            if is_away:
                slot.put(made.setdefault(id(old), placeholder(old, step.dtype)))
            elif value is not first:
                slot.put(made.setdefault(id(old), like(old, value)))


def _value(content: Any) -> Any:
    return mapped.read(content, CPU, content.dtype) if isinstance(content, Stored) else content


def _equal(first: Source, second: Source) -> bool:
    if isinstance(first, Stored) and isinstance(second, Stored):
        if first == second:
            return True
        if (first.dtype, first.strides, second.strides) == (second.dtype, None, None):
            return all(same_bits(a.view(), b.view()) for a, b in zip(first.pieces(), second.pieces(), strict=True))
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
    """Load a file, an index or a folder. With a `device_map`, `dispatch_model` then makes the model run.

    `offload_state_dict` has nothing to save, since no shard is ever in memory as a whole.
    """
    checks.unsupported(offload_8bit_bnb=offload_8bit_bnb)
    if broadcast_from_rank0 or _is_sharded(checks.instance("model", model, Module)):
        if device_map is not None or dtype is not None:
            raise ConfigurationError("A broadcast or sharded load takes no device_map and no dtype. Leave them out.")
        _load_together(model, checkpoint, strict, full_state_dict, broadcast_from_rank0)
        return
    plan = Plan(model, checkpoint, device_map, offload_folder, dtype, offload_buffers, keep_in_fp32_modules or ())
    if offload_folder is None and any(step.place == DISK for step in plan.steps):
        raise ConfigurationError(
            "The device map uses the disk. Pass offload_folder, where dispatch_model will find the index, "
            "or call load_checkpoint_and_dispatch."
        )
    plan.check_names(strict, must_run=False)
    offload.save_offload_index(plan.run(), offload_folder or Path())


def _is_sharded(model: Module) -> bool:
    return any(type(parameter).__name__ == "DTensor" for parameter in model.parameters())


def _load_together(model: Module, checkpoint: StrPath, strict: bool, full: bool, broadcast: bool) -> None:
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    if not dist.is_initialized():
        raise ConfigurationError("broadcast_from_rank0 needs a process group. Create the Accelerator first.")
    state: dict[str, Any] = {}
    fault: list[PacelineError | None] = [None]
    if not broadcast or dist.get_rank() == 0:
        try:
            plan = Plan(model, checkpoint, None, None, None, False)
            plan.check_names(strict, must_run=True)
            keys = {id(slot.tensor): step.key for step in plan.steps for slot in step.slots}
            saved = model.state_dict()
            for name, tensor in every_name(model):
                if id(tensor) in keys and name in saved:
                    state[name] = mapped.view(plan.contents[keys[id(tensor)]]).to(tensor.dtype)
        except PacelineError as error:
            fault = [error]
    if broadcast:  # The other ranks would wait for tensors that never come.
        dist.broadcast_object_list(fault, src=0)
    if fault[0] is not None:
        raise fault[0]
    ties = find_tied_parameters(model)
    options = StateDictOptions(full_state_dict=full, strict=False, broadcast_from_rank0=broadcast)
    set_model_state_dict(model, state, options=options)
    retie_parameters(model, ties)
