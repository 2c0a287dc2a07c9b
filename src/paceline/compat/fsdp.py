"""How `Trainer` saves and loads sharded models and optimizers, in the files that it looks for."""

import importlib
import json
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from paceline.checkpoint import fit, reshard
from paceline.compat.machine import is_peft_model
from paceline.compat.state import PartialState
from paceline.config import environment
from paceline.config.options import StrPath
from paceline.storage import export, merge
from paceline.storage.choose import checked_location
from paceline.training import master_weights, wrappers
from paceline.training.optimizer import parameters_of

MODEL_NAME = "pytorch_model_fsdp"


def save_fsdp_model(
    fsdp_plugin: Any,
    accelerator: Any,
    model: Module,
    output_dir: StrPath,
    model_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> None:
    """Save a sharded model's weights. Every rank must call this.

    Args:
        fsdp_plugin: Its `state_dict_type` chooses one whole file, or a folder of shards.
        accelerator: The accelerator that prepared the model.
        model: The model.
        output_dir: Where to write.
        model_index: Tells several models' files apart.
        adapter_only: Of a PEFT model, save only the active adapter.
        use_dcp: Accepted, and has no effect.
    """
    _save(fsdp_plugin, accelerator, "model", _weights(model, adapter_only), Path(output_dir, MODEL_NAME), model_index)
    _, folder = _places(Path(output_dir, MODEL_NAME), model_index)
    own_dtypes = master_weights.own_dtypes(wrappers.bare(model))
    if own_dtypes and accelerator.is_main_process and folder.is_dir():
        Path(folder, merge.OWN_DTYPES).write_text(json.dumps(own_dtypes))


def load_fsdp_model(
    fsdp_plugin: Any,
    accelerator: Any,
    model: Module,
    input_dir: StrPath,
    model_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> Any:
    """Load what `save_fsdp_model` wrote, on any number of ranks. Every rank must call this.

    Args:
        fsdp_plugin: Not used: the files show how they were saved.
        accelerator: The accelerator that prepared the model.
        model: The model.
        input_dir: Where the files are.
        model_index: As at the save.
        adapter_only: As at the save.
        use_dcp: Accepted, and has no effect.

    Returns:
        The missing and unexpected keys, as `load_state_dict` gives them.
    """
    module = wrappers.bare(model)
    whole, folder = _places(Path(input_dir, MODEL_NAME), model_index)
    accelerator.wait_for_everyone()
    saved = torch.load(whole, "cpu", weights_only=True, mmap=True) if whole.exists() else None
    if master_weights.left_in_half(module):
        accelerator._engine.late_masters.repeat(module, _saved_masters(saved, folder))
    state = _weights(model, adapter_only)
    if saved is not None:
        state = reshard.Resharder().like(saved, state)
    else:
        _dcp().load({"model": state}, checkpoint_id=folder)
    if adapter_only and is_peft_model(module):
        return _peft().set_peft_model_state_dict(module, state, module.active_adapter)
    return module.load_state_dict(state)


def save_fsdp_optimizer(
    fsdp_plugin: Any,
    accelerator: Any,
    optimizer: Any,
    model: Module,
    output_dir: StrPath,
    optimizer_index: int = 0,
    use_dcp: bool = True,
) -> None:
    """Save the state of a sharded model's optimizer. Every rank must call this.

    Args:
        fsdp_plugin: Its `state_dict_type` chooses one whole file, or a folder of shards.
        accelerator: The accelerator that prepared the model.
        optimizer: The optimizer.
        model: The model, which gives the parameters their names.
        output_dir: Where to write.
        optimizer_index: Tells several optimizers' files apart.
        use_dcp: Accepted, and has no effect.
    """
    state = _by_name(optimizer, model)
    _save(fsdp_plugin, accelerator, "optimizer", state, Path(output_dir, "optimizer"), optimizer_index)


def load_fsdp_optimizer(
    fsdp_plugin: Any,
    accelerator: Any,
    optimizer: Any,
    model: Module,
    input_dir: StrPath,
    optimizer_index: int = 0,
    adapter_only: bool = False,
    use_dcp: bool = True,
) -> None:
    """Load what `save_fsdp_optimizer` wrote, on any number of ranks. Every rank must call this.

    Args:
        fsdp_plugin: Not used: the files show how they were saved.
        accelerator: The accelerator that prepared the model.
        optimizer: The optimizer.
        model: The model, which gives the parameters their names.
        input_dir: Where the files are.
        optimizer_index: As at the save.
        adapter_only: Accepted, and has no effect.
        use_dcp: Accepted, and has no effect.

    Raises:
        ResumeError: The saved groups have other sizes than the optimizer's.
    """
    whole, folder = _places(Path(input_dir, "optimizer"), optimizer_index)
    accelerator.wait_for_everyone()
    if whole.exists():
        saved = torch.load(whole, "cpu", weights_only=True, mmap=True)
        fit.check_optimizer(optimizer_index, optimizer, saved)
        optimizer.load_state_dict(reshard.Resharder().optimizer_state(saved, parameters_of(optimizer)))
        return
    # torch loads into tensors that exist, and a new optimizer has none. The folder says which there were.
    state = {**_by_name(optimizer, model), "state": {}}
    parameters = dict(wrappers.bare(model).named_parameters())
    metadata = _dcp().FileSystemReader(folder).read_metadata()
    for key, entry in metadata.state_dict_metadata.items():
        if (place := metadata.planner_data[key])[1] == "state":
            value = None
            parameter = parameters[place[2]]
            if hasattr(entry, "size"):
                like = parameter if entry.size == parameter.shape else torch.empty(entry.size, device="cpu")
                value = torch.empty_like(like, dtype=entry.properties.dtype)
            state["state"].setdefault(place[2], {})[place[3]] = value
    _dcp().load(loaded := {"optimizer": state}, checkpoint_id=folder)
    optimizer.load_state_dict(loaded["optimizer"])


def merge_fsdp_weights(
    checkpoint_dir: str, output_path: str, safe_serialization: bool = True, remove_checkpoint_dir: bool = False
) -> None:
    """Turn sharded weights into one file. Every rank must call this, and the main one does the work.

    Args:
        checkpoint_dir: A checkpoint of Paceline's, or a folder of shards that `save_fsdp_model` wrote.
        output_path: The directory for the file.
        safe_serialization: Write safetensors, and not torch's format.
        remove_checkpoint_dir: Delete `checkpoint_dir` afterwards, unless `output_path` lies in it.

    Raises:
        CheckpointError: `checkpoint_dir` holds no intact weights.
    """
    source = checked_location("checkpoint_dir", checkpoint_dir)
    target = checked_location("output_path", output_path)
    state = PartialState()
    if state.is_main_process:
        merge.merge(source, target, sys.maxsize, safe_serialization)
        if remove_checkpoint_dir and not Path(target).resolve().is_relative_to(Path(source).resolve()):
            shutil.rmtree(source)
    state.wait_for_everyone()


def enable_fsdp_ram_efficient_loading() -> None:
    """Set the variables that make transformers read a pretrained model's weights on the main rank only."""
    environment.update({"ACCELERATE_USE_FSDP": "true", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"})


def disable_fsdp_ram_efficient_loading() -> None:
    """Make transformers read a pretrained model's weights on every rank."""
    environment.update({"FSDP_CPU_RAM_EFFICIENT_LOADING": "false"})


def get_parameters_from_modules(modules: Any, model: Module, device: Any) -> set[torch.nn.Parameter]:
    """Collect some modules' parameters.

    Args:
        modules: The modules, or a regular expression for their names in `model`.
        model: The model that has them.
        device: Modules that the expression matches are moved here.

    Returns:
        Their parameters.
    """
    if isinstance(modules, str):
        modules = [module.to(device) for name, module in model.named_modules() if re.fullmatch(modules, name)]
    return {parameter for module in modules or () for parameter in module.parameters()}


def get_module_class_from_name(module: Module, name: str) -> type | None:
    """Find a class by its name.

    Args:
        module: A model, among whose modules and their nearest base classes to look.
        name: The class's name, without its module.

    Returns:
        The class, or None.
    """
    kinds = (kind for inner in module.modules() for kind in type(inner).__mro__[:3])
    return next((kind for kind in kinds if kind.__name__ == name), None)


def _weights(model: Module, adapter_only: bool) -> dict[str, Any]:
    module = wrappers.bare(model)
    if adapter_only and is_peft_model(module):
        return dict(_peft().get_peft_model_state_dict(module, adapter_name=module.active_adapter))
    return module.state_dict()


def _saved_masters(whole: dict[str, Any] | None, folder: Path) -> list[str]:
    """The names of the weights that were saved in fp32, although the model came in half precision."""
    if whole is not None:
        return [name for name, value in whole.items() if getattr(value, "dtype", None) is torch.float32]
    record = Path(folder, merge.OWN_DTYPES)
    return list(json.loads(record.read_text())) if record.is_file() else []


def _by_name(optimizer: Any, model: Module) -> dict[str, Any]:
    """The optimizer's state as torch.distributed.checkpoint has it. torch's own function steps a new optimizer."""
    names = {id(parameter): name for name, parameter in wrappers.bare(model).named_parameters()}
    numbered = [names[id(parameter)] for parameter in parameters_of(optimizer)]
    state = optimizer.state_dict()
    groups = [{**group, "params": [numbered[number] for number in group["params"]]} for group in state["param_groups"]]
    return {"state": {numbered[number]: value for number, value in state["state"].items()}, "param_groups": groups}


def _places(stem: Path, index: int) -> tuple[Path, Path]:
    return Path(f"{stem}{f'_{index}' if index else ''}.bin"), Path(f"{stem}_{index}")


def _save(plugin: Any, accelerator: Any, name: str, state: dict[str, Any], stem: Path, index: int) -> None:
    whole, folder = _places(stem, index)
    stem.parent.mkdir(parents=True, exist_ok=True)
    if plugin.state_dict_type.name == "FULL_STATE_DICT":
        export.save(reshard.gathered(state, accelerator.is_main_process), whole)
    else:
        _dcp().save({name: state}, checkpoint_id=folder)
        whole.unlink(missing_ok=True)  # Loading would prefer it.


def _dcp() -> Any:
    return importlib.import_module("torch.distributed.checkpoint")


def _peft() -> Any:
    return sys.modules["peft"]
