"""One copy of each model on each rank, with averaged gradients."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join, Joinable
from torch.nn import Module, Parameter

from paceline.config.options import DDPCommunicationHookType as Hook, DistributedDataParallelKwargs
from paceline.core import dtensor, nested, torch_private
from paceline.core.errors import ConfigurationError, TrainingWarning, warn
from paceline.distributed import objects, watchdog
from paceline.distributed.process import Runtime
from paceline.distributed.topology import Topology
from paceline.loop.state import Loop
from paceline.training import wrappers
from paceline.training.prepared import Prepared
from paceline.training.strategies.base import TRAINED_MARK, ModelSettings, SingleProcessStrategy
from paceline.training.strategies.ddp_gaps import Gaps

_HOOKS: dict[Hook, Any] = {
    Hook.NO: default_hooks.allreduce_hook,
    Hook.FP16: default_hooks.fp16_compress_hook,
    Hook.BF16: default_hooks.bf16_compress_hook,
    Hook.POWER_SGD: powerSGD_hook.powerSGD_hook,
    Hook.BATCHED_POWER_SGD: powerSGD_hook.batched_powerSGD_hook,
}
_HOOK_WRAPPERS: dict[Hook, Any] = {
    Hook.FP16: default_hooks.fp16_compress_wrapper,
    Hook.BF16: default_hooks.bf16_compress_wrapper,
}
_POWER_SGD_MEMORY = ("error_dict", "p_memory_dict", "q_memory_dict", "iter")


class DDPStrategy(SingleProcessStrategy):
    """torch's DDP. It also averages the gradients of trained models that DDP has not seen."""

    def __init__(self, loop: Loop, topology: Topology, settings: ModelSettings, prepared: Prepared) -> None:
        super().__init__(loop, topology, settings, prepared)
        self._is_joining = False
        self._has_looked_for_strays = False
        self._layout: list[int] = []
        """The models, and the optimizers' numbers of groups, for which the following were made."""
        self._gaps: list[Gaps] = []
        self._without_ddp: list[list[Parameter]] = []
        """The parameters of each replicated model that has no DDP."""
        self._frozen: list[Parameter] = []
        """Those that have not been trained so far."""

    def _replicate(self, model: Module) -> Module:
        if not any(parameter.requires_grad for parameter in model.parameters()):
            return super()._replicate(model)  # The script may yet unfreeze it.
        return Replicated(model, self._topology.loss, self._settings.ddp, sync=True)

    def replicated_parameters(self) -> dict[str, Parameter]:
        kept_equal = {id(one) for model in self._prepared.models for one in self._kept_equal(model)}
        return self._trained_among(kept_equal)

    def defer_sync(self, models: Sequence[Any]) -> AbstractContextManager[None]:
        return wrappers.unsynced(models)

    def backward(self, loss: Tensor, weight: float | None, options: dict[str, Any]) -> None:
        batch = self._loop.current_batch()
        if batch and batch.uneven and not self._is_joining:
            warn(
                "Some processes have no batch in this step, so DDP will wait for their gradients. Use "
                "even_batches=True, or run the loop inside accelerator.join_uneven_inputs.",
                TrainingWarning,
            )
        self._follow_changes()
        if not self._is_joining:
            self._replica_check.note_pass(self.replicated_parameters)
        for gaps in self._gaps:
            gaps.before_backward(is_only_model=len(self._gaps) == 1)
        self._timed_backward(loss, weight, options)
        has_averaged = self._average_what_ddp_has_not()
        if not self._has_looked_for_strays:
            self._warn_of_strays()
        if not self._is_joining and (has_averaged or any(gaps.has_synced for gaps in self._gaps)):
            self._replica_check.note_joint_pass()

    @contextmanager
    def join_uneven_inputs(self, joinables: Sequence[Any]) -> Iterator[None]:
        members = [wrappers.ddp_of(joinable) or joinable for joinable in joinables]
        if not members or not all(isinstance(member, Joinable) for member in members):
            kinds = [type(joinable).__name__ for joinable in joinables]
            raise ConfigurationError(f"joinables must be prepared models or other Joinables, but are {kinds}.")
        self._is_joining = True
        try:
            with Join(members):
                yield
        finally:
            self._is_joining = False
        self._catch_up()

    def _timed_backward(self, loss: Tensor, weight: float | None, options: dict[str, Any]) -> None:
        """What the pass takes after this rank's own gradients is a wait for the others."""
        computed_at: list[float] = []
        if self._loop.sync_gradients and loss.grad_fn is not None and not torch.compiler.is_compiling():
            torch_private.after_local_gradients(loss, lambda: computed_at.append(time.perf_counter()))
        super().backward(loss, weight, options)
        if computed_at:
            watchdog.note_wait(time.perf_counter() - computed_at[0])

    def wrapper_state(self, model: Module) -> dict[str, Any] | None:
        wrapper = wrappers.ddp_of(model)
        return wrapper.replica_state() if isinstance(wrapper, Replicated) else None

    def load_wrapper_state(self, model: Module, state: dict[str, Any] | None) -> None:
        if isinstance(wrapper := wrappers.ddp_of(model), Replicated):
            wrapper.load_replica_state(state or {"syncs_buffers": True})

    def _kept_equal(self, model: Module) -> list[Parameter]:
        wrapper = wrappers.ddp_of(model)
        if wrapper is None:
            return list(model.parameters()) if _is_marked(model) else []
        if wrapper.process_group.size() != self._topology.world.size or getattr(wrapper, "is_local", False):
            return []
        return [one for name, one in wrapper.module.named_parameters() if name not in wrapper.parameters_to_ignore]

    def _follow_changes(self) -> None:
        """A walk over the modules is too slow for each step. New parameters come with new models or groups."""
        prepared = self._prepared
        layout = [*map(id, prepared.models), *(len(optimizer.param_groups) for optimizer in prepared.optimizers)]
        if layout != self._layout:
            self._layout = layout
            self._look_again()
            self._replica_check.restart()
        elif any(parameter.requires_grad for parameter in self._frozen):
            self._frozen = [parameter for parameter in self._frozen if not parameter.requires_grad]
            self._replica_check.restart()

    def _look_again(self) -> None:
        prepared = self._prepared
        known = {id(gaps.wrapper): gaps for gaps in self._gaps}
        own = [wrapper for wrapper in map(wrappers.ddp_of, prepared.models) if isinstance(wrapper, Replicated)]
        self._gaps = [known.get(id(wrapper)) or Gaps(wrapper) for wrapper in own]
        for gaps in self._gaps:
            gaps.look_again()
        self._without_ddp = [list(one.parameters()) for one in _without_ddp(prepared.models) if _is_marked(one)]
        self._frozen = [one for model in prepared.models for one in model.parameters() if not one.requires_grad]

    def _average_what_ddp_has_not(self) -> bool:
        """Returns whether there was anything."""
        ends_window = self._loop.sync_gradients
        owed = [parameter for gaps in self._gaps for parameter in gaps.after_backward(ends_window)]
        if ends_window:
            owed += self._called_without_ddp()
        if owed:
            # Two models may share a parameter.
            averaged = set().union(*(gaps.wrapper.known_parameters for gaps in self._gaps if gaps.has_synced))
            owed = [parameter for parameter in owed if id(parameter) not in averaged]
        if not owed:
            return False
        if self._is_joining:
            raise ConfigurationError(
                "Inside join_uneven_inputs only DDP can average gradients, and it has not seen some of these: they "
                "were unfrozen after prepare(), or the model was called without its wrapper. Use even_batches=True."
            )
        average_gradients(self._topology.loss, owed)
        return True

    def _called_without_ddp(self) -> list[Parameter]:
        """The trained parameters of models that have no DDP around them.

        A model may have been frozen as a whole when it was prepared. skorch goes on with the bare module or a copy of
        it, and a model that one process pickled never had a DDP.
        """
        prepared = self._prepared
        lists: list[Iterable[Parameter]] = [*self._without_ddp]
        for model in _without_ddp(prepared.accumulated):
            if _is_marked(model) or type(model) in prepared.classes_before_marks:
                lists.append(torch_private.parameters_in(model))
        return [parameter for listed in lists for parameter in listed if parameter.requires_grad]

    def _warn_of_strays(self) -> None:
        self._has_looked_for_strays = True
        prepared = self._prepared
        models = [model for model in (*prepared.models, *prepared.accumulated) if wrappers.ddp_of(model)]
        models += [model for model in prepared.models if any(map(dtensor.is_sharded, model.parameters()))]
        averaged = {parameter for model in models for parameter in model.parameters()}
        averaged.update(self._called_without_ddp())
        for model in prepared.models:  # A unit that is still gathered does not list its shards.
            averaged.update(torch_private.units_by_shard(model))
        groups = [group["params"] for optimizer in prepared.optimizers for group in optimizer.param_groups]
        strays = sum(
            parameter.grad is not None and parameter not in averaged for group in groups for parameter in group
        )
        if strays and averaged:
            warn(
                f"{strays} trained parameters belong to no prepared model, so their gradients are not averaged over "
                "the processes. Put them in a module, and pass that to prepare().",
                TrainingWarning,
            )

    def _catch_up(self) -> None:
        """torch's Join hands on the weights alone. Ranks that missed steps would go on with older moments and rates."""
        group = self._topology.loss
        updates = objects.exchange(group, self._loop.updates)
        if min(updates) == max(updates):
            return
        source = updates.index(max(updates))
        # An optimizer that joins by itself keeps a different part of its state on each rank.
        optimizers = self._prepared.optimizers
        holders: list[Any] = [optimizer for optimizer in optimizers if not isinstance(optimizer.optimizer, Joinable)]
        holders += self._prepared.schedulers
        if scaling := self._loop.scaling:
            scaling.settle()
            holders.append(scaling.scaler)
        own_states = [holder.state_dict() for holder in holders] if group.rank == source else []
        states = objects.share(group, own_states, source)
        if group.rank != source:
            for holder, state in zip(holders, states, strict=True):
                holder.load_state_dict(state)
        self._loop.updates = max(updates)


class Replicated(torch_private.FixedBuckets):
    """DDP that resumes bit for bit, and whose copies attach to the job that loads them."""

    has_run = False
    """With gradients, since the last backward pass that reached it."""
    has_run_synced = False
    """That was outside `no_sync`."""
    is_local = False
    """`LocalSGD` lets the ranks' weights part."""

    def __init__(self, module: Module, runtime: Runtime, options: DistributedDataParallelKwargs, sync: bool) -> None:
        runtime.start()
        arguments = {name: value for name, value in options.to_kwargs().items() if not name.startswith("comm_")}
        devices = None if runtime.device.type == "cpu" or next(module.parameters()).is_cpu else [runtime.device]
        # DDP's constructor takes a gloo group that compares calls for a plain one, and crashes.
        plain = runtime.host_group() if runtime.debug and "gloo" in dist.get_backend() else None
        super().__init__(module, plain, device_ids=devices, init_sync=sync, **arguments)
        vars(wrappers.bare(module))[TRAINED_MARK] = True
        wrappers.mark_as_added(self)
        self.known_parameters = {id(parameter) for parameter in module.parameters() if parameter.requires_grad}
        """The ids of those that DDP averages."""
        self._runtime = runtime
        self._options = options
        self._has_restored_gradients = False
        self._compression: Any = None
        if options.comm_hook in (Hook.POWER_SGD, Hook.BATCHED_POWER_SGD):
            self._compression = powerSGD_hook.PowerSGDState(None, **options.comm_state_option)
        if options.comm_hook != Hook.NO or options.comm_wrapper != Hook.NO:
            hook = _HOOKS[options.comm_hook]
            if options.comm_wrapper != Hook.NO:
                hook = _HOOK_WRAPPERS[options.comm_wrapper](hook)
            self.register_comm_hook(self._compression, hook)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return attach, (self.module, self._runtime, self._options, self.training)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """The module's forward pass."""
        if torch.is_grad_enabled():
            vars(self).update(has_run=True, has_run_synced=self.require_backward_grad_sync)
        if self._has_restored_gradients and torch.is_grad_enabled():
            # DDP divides a gradient that lies in its bucket, and multiplies one that does not. The two round apart.
            self._has_restored_gradients = False
            self.regroup_around_gradients()
        return super().forward(*inputs, **kwargs)  # type: ignore[no-untyped-call]

    def no_sync(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """DDP fails if a static graph's first backward pass is not averaged, and after a resume any may be first."""
        return nullcontext() if self.static_graph else super().no_sync()

    def replica_state(self) -> dict[str, Any]:
        """What this rank's wrapper carries from one step to the next."""
        state: dict[str, Any] = {"syncs_buffers": self.require_forward_param_sync}
        state["gradients_apart"] = self.gradient_as_bucket_view and not self.has_gradients_in_buckets()
        if self._compression is not None:
            state["compression"] = {name: getattr(self._compression, name) for name in _POWER_SGD_MEMORY}
            state["compression_generator"] = self._compression.rng.get_state(legacy=False)
        return state

    def load_replica_state(self, state: dict[str, Any]) -> None:
        """Go on from what `replica_state` gave."""
        self.require_forward_param_sync = state["syncs_buffers"]
        self._has_restored_gradients = state.get("gradients_apart", False)
        if self._compression is not None and "compression" in state:
            for name, value in nested.send_to_device(state["compression"], self.device).items():
                setattr(self._compression, name, value)
            self._compression.rng.set_state(state["compression_generator"])


def attach(module: Module, runtime: Runtime, options: DistributedDataParallelKwargs, training: bool) -> Module:
    """What a pickled `Replicated` becomes: DDP in a job of several ranks, and otherwise the module."""
    if runtime.size == 1 or torch.utils.data.get_worker_info():
        vars(module)[TRAINED_MARK] = True
        return module
    if not any(parameter.requires_grad for parameter in module.parameters()):
        return module
    if not next(module.parameters()).is_cpu:
        module.to(runtime.device)
    # No collective here: one rank may copy its model while the others do not.
    wrapper = Replicated(module, runtime, options, sync=False)
    wrapper.training = training
    return wrapper


def average_gradients(group: Runtime, parameters: Iterable[Parameter]) -> None:
    """What DDP would have done, for weights that it has not seen."""
    trained = [parameter for parameter in dict.fromkeys(parameters) if parameter.requires_grad]
    used = objects.exchange(group, [parameter.grad is not None for parameter in trained])
    pending = []
    for parameter, *used_by_rank in zip(trained, *used, strict=True):
        if any(used_by_rank):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            share = dtensor.local(parameter.grad.div_(group.size))
            pending.append(dist.all_reduce(share, group=group.group_for(parameter), async_op=True))
    for work in pending:
        work.wait()


def _without_ddp(models: Sequence[Any]) -> list[Module]:
    return [model for model in models if isinstance(model, Module) and wrappers.ddp_of(model) is None]


def _is_marked(model: Module) -> bool:
    return any(TRAINED_MARK in vars(layer) for layer in wrappers.layers(model))
