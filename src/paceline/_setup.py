"""From an `Accelerator`'s arguments and the environment to the objects that do its work."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from paceline.checkpoint.schedule import Checkpointer
from paceline.config import environment
from paceline.config.fsdp import FullyShardedDataParallelPlugin
from paceline.config.low_precision import AORecipeKwargs
from paceline.config.options import (
    AutocastKwargs,
    DataLoaderConfiguration,
    DistributedDataParallelKwargs,
    GradientAccumulationPlugin,
    GradScalerKwargs,
    InitProcessGroupKwargs,
    KwargsHandler,
    ProjectConfiguration,
    StrPath,
    TorchDynamoPlugin,
)
from paceline.config.parallelism import ParallelismConfig
from paceline.core import checks
from paceline.core.errors import ConfigurationError
from paceline.distributed import objects
from paceline.distributed.process import Runtime
from paceline.distributed.topology import Topology, make_newest
from paceline.history.meter import Meter
from paceline.loop.observer import Observer
from paceline.storage import catalog
from paceline.storage.choose import checked_location, refuse_url, storage_for
from paceline.tracking.profiler import ProfileKwargs
from paceline.training import fp8
from paceline.training.engine import Engine
from paceline.training.loss_scaling import LossScaling
from paceline.training.precision import DTYPES
from paceline.verify.recorder import Recorder

_HANDLERS = (AutocastKwargs, DistributedDataParallelKwargs, GradScalerKwargs, InitProcessGroupKwargs, ProfileKwargs)
_OPTIONAL_HANDLERS = (AORecipeKwargs,)
_COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def handlers(given: Sequence[KwargsHandler] | None) -> dict[type, Any]:
    """One handler of each kind: the user's, or the default. An optional kind has none."""
    if not isinstance(given, list | tuple | None):
        raise ConfigurationError(f"kwargs_handlers must be a list, but is a {type(given).__name__}.")
    found: dict[type, Any] = {}
    for handler in given or ():
        kind = next((kind for kind in _HANDLERS + _OPTIONAL_HANDLERS if isinstance(handler, kind)), None)
        if kind is None:
            valid = ", ".join(kind.__name__ for kind in _HANDLERS + _OPTIONAL_HANDLERS)
            raise ConfigurationError(f"kwargs_handlers holds a {type(handler).__name__}. Use any of: {valid}.")
        if kind in found:
            raise ConfigurationError(f"kwargs_handlers holds two {kind.__name__}. Merge them into one.")
        found[kind] = handler
    return {kind: found.get(kind) or kind() for kind in _HANDLERS} | found


def global_batch(size: int | None, reproducible: bool) -> tuple[int | None, bool]:
    """The checked `global_batch_size` and `reproducible`: the arguments, or else the launcher's settings."""
    reproducible = checks.flag("reproducible", reproducible) or environment.switch(environment.REPRODUCIBLE)
    if size is None and environment.text(environment.GLOBAL_BATCH_SIZE):
        size = checks.integer(environment.GLOBAL_BATCH_SIZE, environment.number(environment.GLOBAL_BATCH_SIZE, 0), 1)
    if reproducible and size is None:
        raise ConfigurationError("reproducible=True needs global_batch_size, which fixes the samples of an update.")
    return None if size is None else checks.integer("global_batch_size", size, 1), reproducible


def loader_config(given: DataLoaderConfiguration | None, split_batches: bool | None) -> DataLoaderConfiguration:
    """A copy that the accelerator may change."""
    config = DataLoaderConfiguration() if given is None else given
    config = copy.copy(checks.instance("dataloader_config", config, DataLoaderConfiguration))
    if split_batches is not None:
        config.split_batches = checks.flag("split_batches", split_batches)
    return config


def precision_mode(given: str | None) -> str:
    """The argument, or else the launcher's setting."""
    name = "mixed_precision"
    if given is None:
        name = environment.MIXED_PRECISION
        given = environment.text(name) or "no"
    return checks.choice(name, given, DTYPES)


def check_fp8(mode: str, has_recipe: bool) -> None:
    """Refuse before any model is built what `prepare` would."""
    if mode != "fp8":
        if has_recipe:
            raise ConfigurationError(f"AORecipeKwargs need mixed_precision='fp8', but that is {mode!r}. Set it.")
        return
    backend = (environment.text(environment.FP8_BACKEND) or "AO").upper()
    checks.unsupported(**{f"{environment.FP8_BACKEND}={backend} (its fp8 is torchao's)": backend not in ("AO", "NO")})
    fp8.library()


def accumulation(
    steps: int, plugin: GradientAccumulationPlugin | None, global_batch_size: int | None
) -> GradientAccumulationPlugin:
    """A plugin of the accelerator's own, from either argument or else from the launcher's setting."""
    steps = checks.integer("gradient_accumulation_steps", steps, 1)
    if plugin is None:
        if steps == 1:
            steps = checks.integer(
                environment.ACCUMULATION_STEPS, environment.number(environment.ACCUMULATION_STEPS, 1), 1
            )
        plugin = GradientAccumulationPlugin(steps)
    elif steps != 1:
        raise ConfigurationError("Pass gradient_accumulation_steps or gradient_accumulation_plugin, not both.")
    plugin = replace(checks.instance("gradient_accumulation_plugin", plugin, GradientAccumulationPlugin))
    if global_batch_size is not None and (plugin.num_steps not in (None, 1) or not plugin.sync_with_dataloader):
        raise ConfigurationError(
            "global_batch_size decides the accumulation, and ends an update with each epoch. Leave out "
            "gradient_accumulation_steps and sync_with_dataloader=False."
        )
    return plugin


def dynamo(backend: str | None, plugin: TorchDynamoPlugin | None) -> TorchDynamoPlugin:
    """A plugin in which the launcher's settings fill what the arguments leave open."""
    if plugin is not None and backend is not None:
        raise ConfigurationError("Pass dynamo_backend or dynamo_plugin, not both.")
    plugin = checks.instance(
        "dynamo_plugin", TorchDynamoPlugin(backend) if plugin is None else plugin, TorchDynamoPlugin
    )
    plugin = replace(plugin)  # A copy, which reads the variables as they are now.
    if str(getattr(plugin.backend, "value", plugin.backend or "no")).lower() == "no":
        return replace(plugin, backend="no")
    if not callable(plugin.backend):
        plugin.backend = checks.choice("dynamo_backend", plugin.backend, ["no", *_compiler_backends()])
    mode = plugin.mode and checks.choice("The dynamo mode", plugin.mode, _COMPILE_MODES)
    plugin.mode = None if mode == "default" else mode
    return plugin


def _compiler_backends() -> list[str]:
    names = torch.compiler.list_backends(())
    return [name for name in names if not name.endswith(("TESTING_ONLY", "minifier_backend"))]


def project(directory: StrPath | None, config: ProjectConfiguration | None) -> ProjectConfiguration:
    """The user's own config, which goes on counting the checkpoints, or else a new one."""
    config = checks.instance(
        "project_config", ProjectConfiguration() if config is None else config, ProjectConfiguration
    )
    locations = [checked_location("project_dir", given) for given in (directory, config.project_dir) if given]
    refuse_url("logging_dir", config.logging_dir)
    if config.project_dir is None:
        config.set_directories(directory)
    elif directory is not None and str(directory) != str(config.project_dir):
        raise ConfigurationError(
            f"project_dir is {str(directory)!r}, but project_config has {str(config.project_dir)!r}. Give one of them."
        )
    if locations:
        storage_for(locations[0]).check(locations[0])
    return config


def expected_trackers(directory: StrPath | None) -> str | None:
    """The trackers' state in the newest checkpoint by `checkpoint()`. A script that calls that calls `resume()`."""
    if not directory:
        return None
    for location in catalog.newest_first(checked_location("project_dir", directory), numbered_only=True):
        info = catalog.info(location)
        if info.get("series") == "checkpoint":
            return info.get("trackers")
    return None


def rng_types(given: Sequence[str] | None, device: torch.device) -> list[str]:
    """The checked names of generators."""
    valid = dict.fromkeys(("generator", "torch", "cuda", "xpu", device.type))
    valid.pop("cpu", None)
    return [checks.choice("rng_types", name, valid) for name in ([given] if isinstance(given, str) else given or ())]


def loss_scaling(mode: str, options: GradScalerKwargs, device: torch.device) -> LossScaling | None:
    """None unless the precision needs it."""
    if mode != "fp16" or not options.enabled:
        return None
    return LossScaling(torch.amp.GradScaler(device.type, **options.to_kwargs()))


def observer(engine: Engine, checkpointer: Checkpointer) -> Observer:
    """The meter for the run's history or, under `paceline verify`, its recorder."""
    plan = environment.text(environment.VERIFY)
    if plan is None:
        return Meter(engine.loop, engine.topology.world)
    return Recorder(engine, plan, checkpointer.save_to, lambda: checkpointer.run.registered)


def sharding_settings(
    plugin: FullyShardedDataParallelPlugin | None, config: ParallelismConfig | None, reproducible: bool
) -> tuple[FullyShardedDataParallelPlugin | None, ParallelismConfig | None]:
    """The arguments, or else the launcher's settings."""
    if plugin is None and environment.switch("ACCELERATE_USE_FSDP"):
        plugin = FullyShardedDataParallelPlugin()
    if config is None and environment.switch("ACCELERATE_USE_PARALLELISM_CONFIG"):
        config = ParallelismConfig()
    if plugin is not None:
        checks.instance("fsdp_plugin", plugin, FullyShardedDataParallelPlugin)
    if config is not None:  # This checks the fields that were assigned later.
        config = replace(checks.instance("parallelism_config", config, ParallelismConfig))
    if reproducible and config and config.non_data_parallel_size > 1:
        raise ConfigurationError(
            "reproducible=True cannot split layers or sequences, whose sums then depend on the number of processes. "
            "Leave out one of the two: such a run still resumes bit for bit on the same layout."
        )
    return plugin, config


def topology(
    world: Runtime, plugin: FullyShardedDataParallelPlugin | None, config: ParallelismConfig | None
) -> Topology:
    """Arrange the job's ranks. Every rank must call this."""
    # Accelerate's files may hold a config that arranges nothing.
    arranged = _by_config(world, config, plugin) if config and config.total_size > 1 else _by_plugin(world, plugin)
    make_newest(arranged)
    return arranged


def _by_config(world: Runtime, config: ParallelismConfig, plugin: FullyShardedDataParallelPlugin | None) -> Topology:
    cp_size = config.cp_size * config.sp_size
    if config.total_size != world.size:
        raise ConfigurationError(
            f"dp_replicate_size={config.dp_replicate_size}, dp_shard_size={config.dp_shard_size}, cp_size={cp_size} "
            f"and tp_size={config.tp_size} need {config.total_size} processes, but the job has {world.size}. Make them "
            "multiply to that."
        )
    shards = plugin is not None and plugin.sharding_strategy.name != "NO_SHARD"
    return Topology(world, config.dp_replicate_size, config.dp_shard_size, config.tp_size, cp_size, shards)


def _by_plugin(world: Runtime, plugin: FullyShardedDataParallelPlugin | None) -> Topology:
    strategy = plugin.sharding_strategy.name if plugin else "NO_SHARD"
    shards = 1 if strategy == "NO_SHARD" else world.size
    if "HYBRID" in strategy:
        local_ranks = objects.exchange(world, world.local_rank)
        shards = max(local_ranks) + 1
        if local_ranks != list(range(shards)) * (world.size // shards):
            raise ConfigurationError(f"{strategy} needs equally many processes on each machine. Use FULL_SHARD.")
    if plugin and shards == 1 and world.device.type != "cpu" and type(plugin.cpu_offload).__name__ != "OffloadPolicy":
        raise ConfigurationError("cpu_offload moves shards, and this job has one process for each model. Leave it out.")
    return Topology(world, world.size // shards, shards, 1)
