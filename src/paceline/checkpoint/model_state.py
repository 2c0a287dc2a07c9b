"""A model's state under the names that it has without compiled blocks, which are the names in every file."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from torch.nn import Module

from paceline.checkpoint import loading
from paceline.training import quantized
from paceline.training.wrappers import plain_name


def plain(state: dict[str, Any]) -> dict[str, Any]:
    """A state with plain names. One that has them already is returned as it is."""
    if not any(isinstance(key, str) and "_orig_mod" in key for key in state):
        return state
    renamed = OrderedDict((plain_name(key), value) for key, value in state.items())
    if versions := getattr(state, "_metadata", None):
        # A compiled block comes before the module in it, which so has the last word.
        vars(renamed)["_metadata"] = {plain_name(key): version for key, version in versions.items()}
    return renamed


def named_for(module: Module, state: dict[str, Any], own_keys: Iterable[str]) -> Any:
    """A state from a file, with the names that this module has."""
    state = plain(state)
    own = {plain_name(key): key for key in own_keys if isinstance(key, str) and "_orig_mod" in key}
    if not own:
        return state
    renamed = OrderedDict((own.get(key, key), value) for key, value in state.items())
    if versions := getattr(state, "_metadata", None):
        paths = [path for path, _ in module.named_modules(remove_duplicate=False)]
        vars(renamed)["_metadata"] = {path: versions.get(plain_name(path), {}) for path in paths}
    return renamed


def load(module: Module, state: Any, strict: bool) -> None:
    """Call a model's `load_state_dict`, in the way that it takes. The names must have been checked."""
    quantized.load_scales(module, state)
    if not loading.accepts(module.load_state_dict, state, strict=strict):
        module.load_state_dict(state)
        return
    # torch's method would miss what a `state_dict` of the model's own leaves out, such as frozen weights.
    is_torchs = getattr(module.load_state_dict, "__func__", None) is Module.load_state_dict
    module.load_state_dict(state, strict=strict and not is_torchs)
