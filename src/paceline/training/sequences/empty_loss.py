"""The backward pass of a rank whose stretch has no token to learn from, such as one inside a prompt.

Its loss is a mean over nothing, and may be NaN. Yet its gradients cannot be discarded, as they are for a batch of
weight 0: other ranks' tokens attend to this one's, so their losses have gradients here too. Instead, each node between
the loss and the last attention passes on zeros if it gets zeros, where it might make 0/0 of them.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from paceline.training.sequences import attention


@contextmanager
def without_nan(loss: Tensor) -> Iterator[None]:
    """A context for the backward pass of a loss that has been multiplied by 0."""
    nodes = _reached_from([loss.grad_fn])
    before_attention = _reached_from(filter(attention.is_trade, nodes))
    with ExitStack() as stack:
        for node in nodes - before_attention:
            # A node that is written in Python may have attention inside, as reentrant checkpointing's has.
            if not isinstance(node, torch.autograd.function.BackwardCFunction):
                stack.enter_context(node.register_hook(_zeros_for_zeros))
        yield


def _reached_from(starts: Iterable[Any]) -> set[Any]:
    found = set()
    waiting = list(starts)
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [following for following, _ in node.next_functions]
    return found


def _zeros_for_zeros(passed_on: tuple[Tensor | None, ...], got: tuple[Tensor | None, ...]) -> tuple[Any, ...] | None:
    flags = [gradient.any() for gradient in got if type(gradient) is Tensor and not gradient.is_sparse]
    if len(flags) != sum(gradient is not None for gradient in got) or not flags:
        return None
    got_any = torch.stack(flags).any()
    return tuple(
        one.where(got_any.to(one.device), 0) if type(one) is Tensor and not one.is_sparse else one for one in passed_on
    )
