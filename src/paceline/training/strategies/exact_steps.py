"""Optimizer steps whose bits do not depend on where the tensors are cut.

A vector kernel finishes a tensor's last few elements with other code, which may round differently, and a cut moves
those. Basic arithmetic in fp32 and fp64 rounds alike in both. torch's fused kernels do not, so they are replaced. An
optimizer that is not known to use basic arithmetic alone is watched as it steps, and refused if it does anything else.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from types import MethodType
from typing import Any

from torch import Tensor, optim
from torch.optim import Optimizer

from paceline.core import nested, torch_private
from paceline.core.errors import ConfigurationError, ResumeWarning, warn
from paceline.training import hidden_state

KNOWN = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.Adadelta, optim.Adamax),
    *(optim.NAdam, optim.RAdam, optim.ASGD, optim.RMSprop),
)
ARITHMETIC = frozenset(
    {"add", "sub", "rsub", "mul", "div", "addcmul", "addcdiv", "lerp", "sqrt", "reciprocal", "square"}
)
"""Exact in fp32 and fp64."""
_WITHOUT_ROUNDING = frozenset(
    {
        *("abs", "neg", "sign", "sgn", "maximum", "minimum", "clamp", "clamp_min", "clamp_max", "nan_to_num"),
        *("eq", "ne", "lt", "le", "gt", "ge", "isnan", "where", "masked_fill", "logical_and", "logical_or"),
        *("logical_not", "bitwise_and", "bitwise_or", "bitwise_not", "bitwise_xor", "copy", "_to_copy", "clone"),
        *("zero", "fill", "zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "_local_scalar_dense"),
    }
)
_FUSABLE = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad)


def avoid_fused_kernels(optimizer: Optimizer) -> None:
    """Have torch's optimizers use their default kernels, also after a load. Unsharded runs must match sharded ones."""
    for part in (optimizer, *hidden_state.inner_optimizers(optimizer).values()):
        if isinstance(part, _FUSABLE):
            _unfuse(part)
            part.register_load_state_dict_post_hook(_after_load)
            part.register_step_pre_hook(_before_step)


def step_on_shards(optimizer: Any, before_step: Callable[[], None]) -> None:
    """Wrap an optimizer's `step` for sharded parameters, in the way that torch's schedulers do.

    `before_step` is not watched, as a hook of the optimizer would be.
    """
    step = optimizer.step
    if getattr(step, "is_for_shards", False):
        return

    @functools.wraps(step)
    def exact_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        from torch.distributed.tensor.experimental import implicit_replication

        before_step()
        watch = None if type(self) in KNOWN else _Watch(type(self).__name__)
        if watch is not None:
            args = tuple(map(watch.sparing, args))
            kwargs = {name: watch.sparing(value) for name, value in kwargs.items()}
        # Whole parameters can then go through one kernel for lists with the shards, as they do in an unsharded run.
        with implicit_replication(), watch or nullcontext():
            return step(*args, **kwargs)

    vars(exact_step)["is_for_shards"] = True
    optimizer.step = MethodType(exact_step, optimizer)


def is_exact(name: str, arguments: list[Any]) -> bool:
    """Whether the ATen operator of this name gives each element the same bits, wherever its tensors are cut."""
    name = name.removeprefix("_foreach_").removesuffix("_")
    tensors = [argument for argument in arguments if isinstance(argument, Tensor) and argument.ndim]
    if not tensors or name in _WITHOUT_ROUNDING:
        return True
    is_square = name == "pow" and isinstance(arguments[-1], int | float) and arguments[-1] == 2
    is_wide = all(tensor.itemsize >= 4 or not tensor.is_floating_point() for tensor in tensors)
    return (name in ARITHMETIC or is_square) and is_wide


class _Watch(torch_private.OperatorWatch):
    """Raises at the first operator whose result may depend on the cut."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self._kind = kind

    def see(self, name: str, arguments: Any, is_view: bool, is_random: bool) -> None:
        if is_random or not (is_view or is_exact(name, nested.leaves(arguments))):
            raise ConfigurationError(
                f"With reproducible=True, {self._kind} cannot step a sharded model: its step calls {name} in a way "
                "whose result depends on where the tensors are cut. Use an optimizer that treats each element alone, "
                "in fp32, such as AdamW, or do not shard the model."
            )

    def sparing(self, argument: Any) -> Any:
        """A closure's forward and backward pass are no part of the step."""
        return functools.partial(self._run_unwatched, argument) if callable(argument) else argument

    def _run_unwatched(self, closure: Callable[[], Any]) -> Any:
        with self.paused():
            return closure()


def _unfuse(optimizer: Optimizer) -> bool:
    """Returns whether any group was fused."""
    fused = [options for options in (optimizer.defaults, *optimizer.param_groups) if options.get("fused")]
    for options in fused:
        options["fused"] = None
    if fused:
        torch_private.leave_unscaling_to_scaler(optimizer)
    return bool(fused)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    _unfuse(optimizer)  # The script may have added a group.


def _after_load(optimizer: Optimizer) -> None:
    if _unfuse(optimizer):
        warn(
            f"The saved run's {type(optimizer).__name__} had fused=True, which reproducible=True turns off because its "
            "bits depend on how a model is sharded. The run goes on with other last bits than if it had not stopped.",
            ResumeWarning,
        )
