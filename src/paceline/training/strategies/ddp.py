"""One copy of the model on each rank, with averaged gradients."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from paceline.config.options import DDPCommunicationHookType as Hook
from paceline.config.options import DistributedDataParallelKwargs
from paceline.core import dtensor, nested, torch_private
from paceline.distributed import objects
from paceline.distributed.process import Runtime

_HOOKS: dict[Hook, Any] = {
    Hook.NO: default_hooks.allreduce_hook,
    Hook.FP16: default_hooks.fp16_compress_hook,
    Hook.BF16: default_hooks.bf16_compress_hook,
    Hook.POWER_SGD: powerSGD_hook.powerSGD_hook,
    Hook.BATCHED_POWER_SGD: powerSGD_hook.batched_powerSGD_hook,
}
_WRAPPERS: dict[Hook, Any] = {
    Hook.FP16: default_hooks.fp16_compress_wrapper,
    Hook.BF16: default_hooks.bf16_compress_wrapper,
}
_POWER_SGD_MEMORY = ("error_dict", "p_memory_dict", "q_memory_dict", "iter")


class Replicated(torch_private.FixedBuckets):
    """DDP that resumes bit for bit, and whose copies attach to the job that loads them."""

    has_run = False
    """In this micro-batch."""

    def __init__(
        self, module: torch.nn.Module, runtime: Runtime, options: DistributedDataParallelKwargs, sync: bool
    ) -> None:
        runtime.start()
        arguments = {name: value for name, value in options.to_kwargs().items() if not name.startswith("comm_")}
        devices = None if runtime.device.type == "cpu" or next(module.parameters()).is_cpu else [runtime.device]
        # DDP's constructor takes a gloo group that compares calls for a plain one, and crashes.
        plain = runtime.host_group() if runtime.debug and "gloo" in dist.get_backend() else None
        super().__init__(module, plain, device_ids=devices, init_sync=sync, **arguments)
        self._runtime, self._options = runtime, options
        self._has_restored_gradients = False
        self._compression: Any = None
        if options.comm_hook in (Hook.POWER_SGD, Hook.BATCHED_POWER_SGD):
            self._compression = powerSGD_hook.PowerSGDState(None, **options.comm_state_option)
        if options.comm_hook != Hook.NO or options.comm_wrapper != Hook.NO:
            hook = _HOOKS[options.comm_hook]
            if options.comm_wrapper != Hook.NO:
                hook = _WRAPPERS[options.comm_wrapper](hook)
            self.register_comm_hook(self._compression, hook)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _attach, (self.module, self._runtime, self._options, self.training)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self.has_run = True
        if self._has_restored_gradients and torch.is_grad_enabled():
            # DDP divides a gradient that lies in its bucket, and multiplies one that does not. The two round apart.
            self._has_restored_gradients = False
            self.regroup_around_gradients()
        return super().forward(*inputs, **kwargs)  # type: ignore[no-untyped-call]

    def replica_state(self) -> dict[str, Any]:
        """What this rank's wrapper carries from one step to the next."""
        state: dict[str, Any] = {"syncs_buffers": self.require_forward_param_sync}
        state["gradients_apart"] = self.gradient_as_bucket_view and not self.has_gradients_in_buckets()
        if self._compression is not None:
            state["compression"] = {name: getattr(self._compression, name) for name in _POWER_SGD_MEMORY}
            state["compression_generator"] = self._compression.rng.get_state(legacy=False)
        return state

    def load_replica_state(self, state: dict[str, Any]) -> None:
        self.require_forward_param_sync = state["syncs_buffers"]
        self._has_restored_gradients = state.get("gradients_apart", False)
        if self._compression is not None and "compression" in state:
            for name, value in nested.send_to_device(state["compression"], self.device).items():
                setattr(self._compression, name, value)
            self._compression.rng.set_state(state["compression_generator"])


def average_gradients(runtime: Runtime, parameters: Iterable[torch.nn.Parameter]) -> None:
    """What DDP would have done, for weights that it has not seen."""
    trained = [parameter for parameter in dict.fromkeys(parameters) if parameter.requires_grad]
    used = objects.exchange(runtime, [parameter.grad is not None for parameter in trained])
    for parameter, *flags in zip(trained, *used, strict=True):
        if any(flags):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(dtensor.local(parameter.grad.div_(runtime.size)), group=runtime.group_for(parameter))


def _attach(
    module: torch.nn.Module, runtime: Runtime, options: DistributedDataParallelKwargs, training: bool
) -> torch.nn.Module:
    if (
        runtime.size == 1
        or torch.utils.data.get_worker_info()
        or not any(it.requires_grad for it in module.parameters())
    ):
        return module
    if not next(module.parameters()).is_cpu:
        module.to(runtime.device)
    # No collective here: one rank may copy its model while the others do not.
    wrapper = Replicated(module, runtime, options, sync=False)
    wrapper.training = training
    return wrapper
