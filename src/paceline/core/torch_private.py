"""The private names of torch that Paceline uses, in one place for when a release of torch changes them.

tests/core/test_torch_private.py tests the most fragile ones directly. The tests of their callers cover the rest.
"""

import contextlib
import copy
import json
import multiprocessing.connection
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data._utils import collate as collation


class FixedBuckets(DistributedDataParallel):
    """DDP whose gradient buckets are the same from its first step on.

    DDP regroups its buckets after its first backward pass. On three or more ranks the grouping decides the order of
    the sums, so the first step after a resume would round differently. Here the regrouping is ordered before any
    backward pass, with the last parameters first, which is about the order in which gradients arrive.
    """

    def __init__(self, module: torch.nn.Module, built_on: Any = None, **options: Any) -> None:
        """`built_on` is a group of the same ranks that stands in for the default one during construction."""
        super().__init__(module, process_group=built_on, **options)
        if built_on is not None:
            self._update_process_group(dist.group.WORLD)  # type: ignore[no-untyped-call]
        self.reducer._push_all_rebuilt_params()

    def regroup_around_gradients(self) -> None:
        """Do the pending regrouping now, without making the present gradients views of the new buckets."""
        gradients = [(parameter, parameter.grad) for parameter in self.parameters()]
        self.reducer._rebuild_buckets()
        for parameter, gradient in gradients:
            parameter.grad = gradient

    def has_gradients_in_buckets(self) -> bool:
        """Whether some gradient is a view of a bucket, as under `gradient_as_bucket_view`."""
        return any(parameter.grad is not None and parameter.grad._is_view() for parameter in self.parameters())

    def _build_params_for_reducer(self) -> tuple[list[Any], list[bool]]:
        parameters, sparse = super()._build_params_for_reducer()  # type: ignore[no-untyped-call]
        if self.find_unused_parameters:  # Then DDP keeps its first buckets, and reverses them itself.
            return parameters, sparse
        return parameters[::-1], sparse[::-1]


class OperatorWatch(TorchDispatchMode):
    """A context in which `see` is told of each ATen operator before it runs."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def see(self, name: str, arguments: Any, is_view: bool, is_random: bool) -> None:
        """`name` has no namespace and no overload."""

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Operators inside run as if nothing watched."""
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        try:
            yield
        finally:
            self.__enter__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.see(func.overloadpacket.__name__, args, func.is_view, torch.Tag.nondeterministic_seeded in func.tags)
        return func(*args, **(kwargs or {}))


def leave_unscaling_to_scaler(optimizer: torch.optim.Optimizer) -> None:
    """An optimizer that was built with `fused=True` has told `GradScaler` that its kernel unscales the gradients."""
    vars(optimizer).pop("_step_supports_amp_scaling", None)


def default_store() -> Any:
    """The key-value store of the default process group."""
    return dist.distributed_c10d._get_default_store()


def timeout_seconds(group: Any) -> float:
    """The timeout of a group's collectives."""
    return float(group._get_backend(group._device_types[0]).options._timeout.total_seconds())


def timeout_if_known(group: Any) -> float | None:
    """`timeout_seconds` for a group of any back end. Not all of them tell."""
    for device in group._device_types:
        backend = group._get_backend(device)
        options = getattr(getattr(backend, "wrapped_pg", backend), "options", None)
        if options is not None:
            return float(options._timeout.total_seconds())
    return None


def found_overflow(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> bool:
    """Whether the scaler skipped this optimizer's step. Fused optimizers give no other sign of it."""
    return any(bool(found) for found in scaler._found_inf_per_device(optimizer).values())


def compiled_original(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module that `torch.compile` wrapped, if `module` is such a wrapper."""
    children = module._modules  # TorchScript's has no `get`.
    return children["_orig_mod"] if "_orig_mod" in children else None  # noqa: SIM401


def parameters_in(model: torch.nn.Module) -> Iterable[torch.nn.Parameter]:
    """`model.parameters()`, though tied ones may repeat. torch's walk spends most of its time on building names."""
    kind = type(model)
    plain = torch.nn.Module
    if kind.parameters is not plain.parameters or kind.named_parameters is not plain.named_parameters:
        return model.parameters()
    found: list[torch.nn.Parameter | None] = []
    waiting: list[torch.nn.Module | None] = [model]
    seen: set[torch.nn.Module | None] = {None}
    while waiting:
        if (module := waiting.pop()) not in seen:
            assert module is not None
            seen.add(module)
            found += module._parameters.values()
            waiting += reversed([*module._modules.values()])
    return [parameter for parameter in found if parameter is not None]


def has_scaled(scaler: torch.amp.GradScaler) -> bool:
    """Whether the scaler has been given a loss yet."""
    return scaler._scale is not None


def without_workers(loader: Any) -> Any:
    """A shallow copy of a `DataLoader` that shares no persistent workers with it, and so can be pickled."""
    clone = copy.copy(loader)
    clone._iterator = None
    return clone


def show_to_worker(**fields: Any) -> None:
    """Change what `get_worker_info()` says in this worker. Its result is frozen."""
    for name, value in fields.items():
        object.__setattr__(torch.utils.data.get_worker_info(), name, value)


def show_initial_seed(seed: int) -> None:
    """Change what `torch.initial_seed()` says, and not what is drawn. It is the first entry of the state."""
    state = torch.get_rng_state()
    state[:8] = torch.tensor([seed]).view(torch.uint8)
    torch.set_rng_state(state)


def stop_workers(iterator: Any) -> None:
    """End a loader's workers now, not when the last traceback that mentions its iterator is gone."""
    iterator._shutdown_workers()


def drop_persistent_workers(loader: Any) -> None:
    """The loader's next iteration starts new ones."""
    loader._iterator = None


def pin(batch: Any) -> Any:
    """Pin a batch as torch's loader does."""
    return torch.utils.data._utils.pin_memory.pin_memory(batch)


def compiled_like(compiled: Any, module: torch.nn.Module) -> torch.nn.Module:
    """`module`, compiled with the settings of another compiled module."""
    wrapper: torch.nn.Module = type(compiled)(module, compiled.dynamo_ctx)
    return wrapper


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a sparse tensor, coalesced or not."""
    return tensor._indices(), tensor._values()


def flatten(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The values of two or more tensors in one new row. A loop in Python would take longer than the copy."""
    return torch._C._nn.flatten_dense_tensors(tensors)


def dead_workers(iterator: Any) -> list[tuple[int, int, int]]:
    """The number, process id and exit code of each worker that has died, or does within a moment."""
    multiprocessing.connection.wait([worker.sentinel for worker in iterator._workers], 0.5)
    return [(number, worker.pid, worker.exitcode) for number, worker in enumerate(iterator._workers) if worker.exitcode]


def is_stock_collation(function: Any) -> bool:
    """Whether this is torch's `default_collate`, and nobody has changed or extended how that treats a type."""
    functions = collation.default_collate_fn_map
    return (
        function is collation.default_collate
        and functions[torch.Tensor] in (collation.collate_tensor_fn, _stack_unshared)
        and all(collate is _stack_unshared or is_torchs(collate) for collate in functions.values())
    )


def is_torchs(function: Any) -> bool:
    """Whether torch's data package defines this function. A wrapper may copy `__module__`, but not this."""
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith("torch.utils.data.")


def collate_without_shared_memory() -> None:
    """In a worker, `default_collate` stacks into /dev/shm, also when a user's function calls it."""
    if collation.default_collate_fn_map[torch.Tensor] is collation.collate_tensor_fn:
        collation.default_collate_fn_map[torch.Tensor] = _stack_unshared


def _stack_unshared(samples: Any, *, collate_fn_map: Any = None) -> Any:
    first = samples[0]
    if first.layout != torch.strided or first.is_nested or first.is_quantized:
        return collation.collate_tensor_fn(samples, collate_fn_map=collate_fn_map)
    return torch.stack(samples, out=first.new_empty((len(samples), *first.shape)))


def collation_into(stack: Callable[[list[torch.Tensor]], torch.Tensor | None]) -> Callable[[Any], Any]:
    """`default_collate`, with tensors stacked by `stack` wherever that returns one."""

    def collate_tensors(samples: Any, *, collate_fn_map: Any = None) -> Any:
        stacked = stack(list(samples))
        return _stack_unshared(samples, collate_fn_map=collate_fn_map) if stacked is None else stacked

    functions = {**collation.default_collate_fn_map, torch.Tensor: collate_tensors}
    return lambda samples: collation.collate(samples, collate_fn_map=functions)


def collective_counts() -> tuple[int, int]:
    """How many collectives this process has begun in all its groups, and how many of those are not finished."""
    all_begun = 0
    unfinished = 0
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        dump = getattr(torch._C._distributed_c10d, name, None)
        statuses = json.loads(dump(False, True)).get("pg_status", {}) if dump else {}
        for status in statuses.values():
            begun = int(status["last_enqueued_collective"])
            finished = max(int(status["last_completed_collective"]), 0)
            all_begun += begun
            unfinished += max(begun - finished, 0)
    return all_begun, unfinished


def after_local_gradients(loss: torch.Tensor, callback: Callable[[], None]) -> None:
    """Have the backward pass from `loss` call a function once it has computed all, before DDP waits for its sums."""
    loss.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(callback))


def sequence_number(group: Any) -> int:
    """Grows with each call in a group, also with the sends and receives that `collective_counts` leaves out."""
    return int(group._get_sequence_number_for_group())


def compare_calls(group: Any, store: Any, seconds: float) -> None:
    """Have a group compare its ranks' calls, as it would if it had been made under TORCH_DISTRIBUTED_DEBUG=DETAIL."""
    backends = {device: group._get_backend(device) for device in group._device_types}
    accelerators = [device for device in backends if device.type != "cpu" and torch.accelerator.is_available()]
    backend = backends[accelerators[0] if accelerators else torch.device("cpu")]
    if hasattr(backend, "wrapped_pg"):
        return
    wrapper = dist.distributed_c10d._create_process_group_wrapper(
        backend, group.group_name, store, group.rank(), group.size(), timedelta(seconds=seconds)
    )
    for device in backends:
        if backends[device] is backend:
            group._register_backend(device, group.BackendType.CUSTOM, wrapper)


def open_event_file(writer: Any) -> None:
    """Have a `SummaryWriter` that was closed begin a new file, as it would for its next value."""
    writer._get_file_writer()


def tensor_table(module: torch.nn.Module, name: str) -> dict[str, Any]:
    """Where a module keeps this parameter or buffer. Writing there is quick, and runs no registration hook."""
    return module._parameters if name in module._parameters else module._buffers


def member_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Where a module keeps its own parameters, its buffers and its children."""
    return [module._parameters, module._buffers, module._modules]


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy each tensor into its target. A loop in Python would take longer than small copies do."""
    if targets:
        torch._foreach_copy_(targets, sources)


def unsaved_buffers(module: torch.nn.Module) -> set[str]:
    """The names of a module's own buffers that its state dict leaves out."""
    return module._non_persistent_buffers_set


def has_state_dict_hooks(optimizer: Any) -> bool:
    """Whether a hook may change what the `state_dict` of one of torch's optimizers gives."""
    return bool(optimizer._optimizer_state_dict_pre_hooks or optimizer._optimizer_state_dict_post_hooks)


def has_buffers(model: torch.nn.Module) -> bool:
    """Whether `model.buffers()` would give any, without the time that it spends on names."""
    modules: list[Any] = [model]
    seen = {id(model)}
    for module in modules:
        if len(module._buffers):
            return True
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return False


def has_forward_pre_hooks(module: torch.nn.Module) -> bool:
    """Whether torch runs a hook of this module's own before its `forward`."""
    return bool(module._forward_pre_hooks)


def write_count(tensor: torch.Tensor) -> int:
    """How often a tensor was changed in place. Tensors made in inference mode keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def offset_in_file(tensor: torch.Tensor) -> int | None:
    """Where the storage of a tensor from `torch.load(map_location="meta")` starts, if torch has noted it."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)


def replace_tensor_tables(module: torch.nn.Module, convert: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Change the dicts in which `module.name` looks for parameters and buffers."""
    vars(module).update(_parameters=convert(module._parameters), _buffers=convert(module._buffers))


def gathered_parameters(unit: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each shard of an FSDP unit that has run, with the whole parameter that stands in its place meanwhile."""
    records = [record for group in _fsdp_groups(unit) for record in group.fsdp_params]
    return [(one.sharded_param, one._unsharded_param) for one in records if hasattr(one, "_unsharded_param")]


def units_by_shard(model: torch.nn.Module) -> dict[Any, Any]:
    """The FSDP unit that manages each of a model's shards."""
    units = (module for module in model.modules() if hasattr(type(module), "_get_fsdp_state"))
    return {shard: unit for unit in units for shard, _ in gathered_parameters(unit)}


def reduce_left_gradients(unit: Any) -> None:
    """End a backward pass once more, for all FSDP units of this one's model. That reduces their gathered gradients."""
    with torch.no_grad():
        unit._get_fsdp_state()._root_post_backward_final_callback()


def gathers_in_fixed_type(unit: Any) -> bool:
    """Whether an FSDP unit converts its shards as it gathers them, so that their own type may change."""
    return all(group.mp_policy.param_dtype is not None for group in _fsdp_groups(unit))


def reread_shards(unit: Any) -> None:
    """Have an FSDP unit, which is not gathered now, take up its shards' present memory."""
    with torch.no_grad():
        for group in _fsdp_groups(unit):
            for record in group.fsdp_params:
                record.reset_sharded_param()
                record.init_dtype_attrs(group.mp_policy)


def reread_trained_types(unit: Any) -> None:
    """FSDP takes the types of a unit's gradients from what is trained in its first forward pass. Take them again."""
    for group in _fsdp_groups(unit):
        group._init_mp_dtypes()


def replace_shard_data(parameter: Any, values: Any) -> None:
    """`parameter.data = values` for DTensors, where that alone changes only the wrapper."""
    parameter.data = values
    parameter._local_tensor = values._local_tensor
    parameter._spec = values._spec


def is_node_at_unit_inputs(node: Any) -> bool:
    """Whether this node of a graph is the one through which FSDP passes a unit's inputs."""
    return type(node).__name__ == "RegisterPostBackwardFunctionBackward"


def place_in_forward(node: Any) -> int:
    """Grows with each node that the forward pass adds to a graph."""
    return int(node._sequence_nr())


def _fsdp_groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
    return [group for group in groups if group is not None]


def last_seeding() -> tuple[Any, ...]:
    """Objects of which one is replaced at each `torch.manual_seed`, even if that leaves the generator as it was.

    torch queues the seed for each kind of device that has not started, and no process starts both of these.
    """
    return torch.cuda._lazy_seed_tracker.manual_seed_all_cb, torch.xpu._lazy_seed_tracker.manual_seed_all_cb


def version(tensor: torch.Tensor) -> int:
    """How often a tensor has been changed in place."""
    return tensor._version


def recompile_limit() -> int:
    """How many graphs `torch.compile` makes for one function, after which that runs uncompiled."""
    return int(torch._dynamo.config.recompile_limit)


def hand_over_hooks(old: torch.nn.Module, new: torch.nn.Module) -> None:
    """Give a module that replaces another that one's forward and backward hooks. Their handles go on working."""
    prefixes = ("_forward_", "_backward_", "_is_full_backward_hook")
    vars(new).update({name: hooks for name, hooks in vars(old).items() if name.startswith(prefixes)})
