"""Undoing what a resumed script changes on its way back to where it saved. The checkpoint holds those changes already.

Each function takes a copy, and returns what puts it back.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from paceline.core import nested
from paceline.core.fingerprint import fingerprint
from paceline.training.prepared import Prepared

_LARGEST_STATE = 2**20
"""A registered object with more numbers, such as a moving average of the weights, is not copied."""


def back_up_buffers(prepared: Prepared) -> Callable[[], None]:
    """A pass that is given again may move the statistics of a batch norm once more."""
    buffers = [buffer for model in prepared.models for buffer in model.buffers() if _is_plain(buffer)]
    copies = [buffer.to("cpu", copy=True) for buffer in buffers]

    @torch.no_grad()
    def restore() -> None:
        for buffer, saved in zip(buffers, copies, strict=True):
            if buffer.shape == saved.shape and not torch.equal(buffer.cpu(), saved):
                buffer.copy_(saved)

    return restore


def back_up_settings(prepared: Prepared, registered: Sequence[Any]) -> Callable[[], None]:
    """An epoch's body may lower the learning rate, or step a scheduler that is registered."""
    groups = [group for optimizer in prepared.optimizers for group in optimizer.param_groups]
    settings = [{name: value for name, value in group.items() if _is_setting(value)} for group in groups]
    states = [(holder, holder.state_dict()) for holder in registered]
    copies = [(holder, copy.deepcopy(state)) for holder, state in states if _is_small(state)]

    def restore() -> None:
        for holder, state in copies:
            if fingerprint(holder.state_dict()) != fingerprint(state):
                holder.load_state_dict(copy.deepcopy(state))
        for group, saved in zip(groups, settings, strict=True):
            group.update(saved)

    return restore


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta


def _is_setting(value: Any) -> bool:
    return isinstance(value, int | float | tuple)


def _is_small(state: Any) -> bool:
    return sum(tensor.numel() for tensor in nested.tensors(state)) <= _LARGEST_STATE
