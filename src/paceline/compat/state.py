"""Accelerate's process-wide state, which clients create in one place and count on in another."""

import weakref
from typing import Any, ClassVar

from paceline import _setup
from paceline.compat import deepspeed
from paceline.compat.refusals import refused
from paceline.config import environment
from paceline.config.options import GradientAccumulationPlugin, InitProcessGroupKwargs
from paceline.core import pickling
from paceline.core.errors import ConfigurationError, UnsupportedError
from paceline.distributed import partial_state
from paceline.distributed.process import Runtime
from paceline.loop import gradient_state, iteration
from paceline.loop.state import Loop

_DECIDED = ("mixed_precision", "fsdp_plugin", "deepspeed_plugin", "dynamo_plugin", "parallelism_config")


class PartialState(partial_state.PartialState):
    """All instances are alike: the first one's settings hold until `_reset_state`.

    Args:
        cpu: Use the CPU even if there is a GPU.
        **kwargs: The fields of `InitProcessGroupKwargs`.

    Raises:
        UnsupportedError: The arguments or the environment ask for a back end that Paceline does not implement.
    """

    _shared_state: ClassVar[dict[str, Any]] = {}
    fork_launched = False

    def __init__(self, cpu: bool = False, **kwargs: Any) -> None:
        environment.refuse_other_back_ends()
        deepspeed.stand_in_for_transformers()
        if kwargs.pop("_use_sagemaker_dp", False):
            raise UnsupportedError("Paceline does not implement SageMaker's data parallelism.")
        known = PartialState._shared_state.get("runtime")
        if known is None or (cpu and not known.cpu):
            known = Runtime(cpu, InitProcessGroupKwargs(**{"backend": None, **kwargs}))
        self._runtime = PartialState._shared_state["runtime"] = known.start()

    @staticmethod
    def _reset_state() -> None:
        PartialState._shared_state.clear()

    @property
    def debug(self) -> bool:
        """Whether the ranks compare their collective calls, as under `--debug`. Every rank must set it alike."""
        return environment.switch(environment.DEBUG_MODE)

    @debug.setter
    def debug(self, compares: bool) -> None:
        partial_state.set_debug(self._runtime, compares)
        if (newest := AcceleratorState._shared_state.get("_runtime")) is not None:
            partial_state.set_debug(newest, compares)

    def set_device(self) -> None:
        """Make this rank's device torch's current one. It needs no other rank."""
        self._runtime.start()


class AcceleratorState(partial_state.AcceleratorState, PartialState):
    """Without arguments, the state of the newest `Accelerator`. The arguments count only before there is one.

    Args:
        mixed_precision: `"no"`, `"fp16"`, `"bf16"` or `"fp8"`.
        cpu: Use the CPU even if there is a GPU.
        dynamo_plugin: Accepted, and has no effect.
        deepspeed_plugin: The DeepSpeed config to show.
        fsdp_plugin: The sharding to show.
        torch_tp_plugin: Not implemented.
        megatron_lm_plugin: Not implemented.
        parallelism_config: The arrangement of the ranks to show.
        **kwargs: The fields of `InitProcessGroupKwargs`.

    Raises:
        ConfigurationError: No accelerator has been made.
        UnsupportedError: A plugin is given that is not implemented.
    """

    _shared_state: ClassVar[dict[str, Any]] = {}
    dynamo_plugin = None
    get_deepspeed_plugin = select_deepspeed_plugin = staticmethod(refused("several deepspeed_plugins"))

    def __init__(
        self,
        mixed_precision: str | None = None,
        cpu: bool = False,
        dynamo_plugin: Any = None,
        deepspeed_plugin: Any = None,
        fsdp_plugin: Any = None,
        torch_tp_plugin: Any = None,
        megatron_lm_plugin: Any = None,
        parallelism_config: Any = None,
        _from_accelerator: bool = False,
        **kwargs: Any,
    ) -> None:
        if torch_tp_plugin or megatron_lm_plugin:
            raise UnsupportedError("Paceline does not implement Megatron-LM or torch_tp_plugin.")
        shared = AcceleratorState._shared_state
        if not (shared or _from_accelerator):
            raise ConfigurationError("AcceleratorState shows an accelerator's state. Create an Accelerator first.")
        if not shared:
            runtime = PartialState(cpu, **kwargs)._runtime
            precision = _setup.precision_mode(mixed_precision)
            shown = partial_state.AcceleratorState(
                runtime, precision, fsdp_plugin, parallelism_config, deepspeed_plugin
            )
            shared.update(vars(shown))
        vars(self).update(shared)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _DECIDED and value != getattr(self, name):
            raise ConfigurationError(f"state.{name} cannot be changed. Pass it to a new Accelerator.")
        super().__setattr__(name, value)

    @staticmethod
    def _reset_state(reset_partial_state: bool = False) -> None:
        AcceleratorState._shared_state.clear()
        if reset_partial_state:
            PartialState._reset_state()

    @property
    def is_fsdp2(self) -> bool:
        """Whether the job has several ranks and an `fsdp_plugin`."""
        return self.fsdp_plugin is not None and self.use_distributed


class GradientState(gradient_state.GradientState):
    """The newest accelerator's accumulation, and the pass over any prepared loader that gave the latest batch.

    Args:
        gradient_accumulation_plugin: Replaces that accelerator's.
    """

    _shared_state: ClassVar[dict[str, Any]] = {}

    def __init__(self, gradient_accumulation_plugin: GradientAccumulationPlugin | None = None) -> None:
        if gradient_accumulation_plugin is not None:
            self._loop.set_plugin(gradient_accumulation_plugin)

    def __getstate__(self) -> dict[str, Any]:
        return pickling.pack_with_added(self, [])

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.unpack(self, state, [])

    @property
    def _loop(self) -> Loop:  # type: ignore[override]
        shared = GradientState._shared_state
        newest: Loop | None = shared["newest"]() if "newest" in shared else None
        return newest or shared.setdefault("own", Loop(GradientAccumulationPlugin()))

    def _iteration(self) -> iteration.Iteration | None:
        return next((live for live in reversed(iteration.all_live()) if live.batch_info), None)

    @staticmethod
    def _reset_state() -> None:
        GradientState._shared_state.clear()


def do_nothing(*args: Any, **kwargs: Any) -> None:
    """Do nothing.

    Args:
        *args: Ignored.
        **kwargs: Ignored.
    """


def get_active_deepspeed_plugin(state: partial_state.AcceleratorState) -> Any:
    """Get an accelerator's DeepSpeed config.

    Args:
        state: That accelerator's state.

    Returns:
        Its `DeepSpeedPlugin`.

    Raises:
        ConfigurationError: It shows none.
    """
    if state.deepspeed_plugin is None:
        raise ConfigurationError("This accelerator shows no DeepSpeed config. Pass it a deepspeed_plugin.")
    return state.deepspeed_plugin


def publish(state: partial_state.AcceleratorState, loop: Loop) -> None:
    """Make an accelerator the newest."""
    AcceleratorState._shared_state.update(vars(state))
    GradientState._shared_state["newest"] = weakref.ref(loop)


def is_initialized() -> bool:
    """Tell whether an accelerator has been made.

    Returns:
        Whether `AcceleratorState()` has anything to show.
    """
    return bool(AcceleratorState._shared_state)
