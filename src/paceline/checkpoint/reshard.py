"""Bringing tensors from one layout into another: whole, or in this run's shards."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from paceline.bigmodel.align import get_state_dict_offloaded_model, offloaded_sources
from paceline.checkpoint import optimizer_state
from paceline.core import dtensor, nested, ties
from paceline.core.errors import ResumeError
from paceline.storage.sharded_tensors import SavedTensor
from paceline.training import master_weights
from paceline.training.engine import Engine


class Resharder:
    """Reads from saved tensors only the part that this rank is to hold."""

    def __init__(self) -> None:
        self._locator = dtensor.ShardLocator()

    def like(self, saved: Any, present: Any) -> Any:
        """`saved`, with each tensor laid out as the one in its place in `present`. Tied tensors stay one."""
        made: dict[Any, Any] = {}

        def fitted(value: Any, model: Any) -> Any:
            if isinstance(value, SavedTensor | torch.Tensor):
                fits = dtensor.is_sharded(model) and model.shape == value.shape
                key = id(value), fits and (model.device_mesh, model.placements)
                if key not in made:
                    made[key] = self._cut(value, model, model.placements) if fits else _whole(value)
                return made[key]
            if isinstance(value, dict):
                result = copy.copy(value)
                for name, item in value.items():
                    result[name] = fitted(item, model.get(name) if isinstance(model, Mapping) else None)
                return result
            others = iter(model if isinstance(model, list | tuple) else ())
            is_sequence = type(value) in (list, tuple)
            return type(value)(fitted(item, next(others, None)) for item in value) if is_sequence else value

        result = fitted(saved, present)
        # `fitted` refers to itself. torch 2.9 loses a DTensor's parts when such a cycle around it is collected.
        made.clear()
        return result

    def optimizer_state(self, saved: Any, parameters: list[Any]) -> Any:
        """Each state is cut as its parameter is, along the dimensions that it has in full."""
        if not optimizer_state.is_standard(saved, len(parameters)):
            return self._by_shape(saved, parameters)
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        by_number = dict(zip(numbers, parameters, strict=True))

        def fitted(value: Any, parameter: Any) -> Any:
            if not isinstance(value, SavedTensor | torch.Tensor):
                return nested.map_children(lambda item: fitted(item, parameter), value)
            if not dtensor.is_sharded(parameter) or len(value.shape) != parameter.ndim:
                return _whole(value).clone()
            from torch.distributed.tensor import Replicate

            placements = []
            for placement in parameter.placements:
                dimension = dtensor.cuts_along(placement, parameter.ndim)
                is_in_full = dimension is not None and value.shape[dimension] == parameter.shape[dimension]
                placements.append(placement if is_in_full else Replicate())
            return self._cut(value, parameter, placements)

        state = {number: fitted(value, by_number.get(number)) for number, value in saved["state"].items()}
        others = {key: value for key, value in saved.items() if key not in ("state", "param_groups")}
        groups = fitted(saved["param_groups"], None)
        return {**self._by_shape(others, parameters), "state": state, "param_groups": groups}

    def _by_shape(self, saved: Any, parameters: list[Any]) -> Any:
        """In a format of the optimizer's own, only its shape says to which parameter a tensor belongs."""
        if not isinstance(saved, SavedTensor | torch.Tensor):

            def fitted(item: Any) -> Any:
                return self.optimizer_state(item, parameters)

            return nested.map_children(fitted, saved)
        alike = [parameter for parameter in parameters if tuple(parameter.shape) == tuple(saved.shape)]
        layouts = {dtensor.is_sharded(one) and (one.device_mesh, one.placements) for one in alike}
        if len(layouts) > 1:
            raise ResumeError(
                f"An optimizer has a state format of its own, and its parameters of shape {tuple(saved.shape)} are "
                "sharded in different ways, so there is no telling how to cut their state. Give those an optimizer "
                "each."
            )
        return self._cut(saved, alike[0], alike[0].placements) if any(layouts) else _whole(saved).clone()

    def _cut(self, value: SavedTensor | torch.Tensor, model: Any, placements: Any) -> torch.Tensor:
        from torch.distributed.tensor import DTensor

        stored = value if isinstance(value, SavedTensor) else SavedTensor.of(value)
        part = stored.read(self._locator.runs(stored.shape, model.device_mesh, placements))
        strides = torch.empty(stored.shape, device="meta").stride()
        cut = DTensor.from_local(part, model.device_mesh, placements, shape=stored.shape, stride=strides)
        return cut.to(model.device)


def as_stored(engine: Engine, state: Any, writes: bool) -> Any:
    """A model's or an optimizer's state, gathered unless checkpoints hold shards."""
    must_gather = engine.strategy.has_shards and not engine.strategy.saves_shards
    return gathered(state, keeps=writes) if must_gather else state


def gathered(state: Any, keeps: bool) -> Any:
    """`state` with whole tensors in host memory, if this rank `keeps` it. All ranks take part, one tensor at a time."""
    made: dict[Any, Any] = {}

    def gather(tensor: Any) -> Any:
        if not dtensor.is_sharded(tensor):
            return tensor.cpu() if keeps else None
        # A rank with an empty shard cannot see that two are tied, so all gather both.
        whole = tensor.to(tensor.device_mesh.device_type).full_tensor()
        return made.setdefault(ties.identity(tensor), whole.cpu()) if keeps else None

    result = nested.map_tensors(gather, state)
    return result if keeps else {}


def whole_weights(model: torch.nn.Module, keeps: bool) -> dict[str, Any]:
    """A model's `state_dict` for export: in its own types, and with the values that are offloaded or on other ranks."""
    state = get_state_dict_offloaded_model(model) if offloaded_sources(model) else model.state_dict()
    state = master_weights.in_own_dtypes(model, state)
    return gathered(state, keeps) if any(map(dtensor.is_sharded, state.values())) else state


def _whole(value: SavedTensor | torch.Tensor) -> torch.Tensor:
    return value.read() if isinstance(value, SavedTensor) else value
