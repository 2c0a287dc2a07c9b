"""From an `Accelerator`'s arguments and the environment to the objects that do its work."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from paceline.config import environment
from paceline.config.fsdp import FullyShardedDataParallelPlugin
from paceline.config.options import (
    AutocastKwargs,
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
from paceline.distributed.topology import Topology
from paceline.storage import catalog
from paceline.tracking.profiler import ProfileKwargs
from paceline.training.precision import DTYPES

_HANDLERS = (AutocastKwargs, DistributedDataParallelKwargs, GradScalerKwargs, InitProcessGroupKwargs, ProfileKwargs)
_COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def handlers(given: Sequence[KwargsHandler] | None) -> dict[type, Any]:
    """One handler of each kind: the user's, or the default."""
    if not isinstance(given, list | tuple | None):
        raise ConfigurationError(f"kwargs_handlers must be a list, but is a {type(given).__name__}.")
    found: dict[type, Any] = {}
    for handler in given or ():
        kind = next((kind for kind in _HANDLERS if isinstance(handler, kind)), None)
        if kind is None:
            valid = ", ".join(kind.__name__ for kind in _HANDLERS)
            raise ConfigurationError(f"kwargs_handlers holds a {type(handler).__name__}. Use any of: {valid}.")
        if kind in found:
            raise ConfigurationError(f"kwargs_handlers holds two {kind.__name__}. Merge them into one.")
        found[kind] = handler
    return {kind: found.get(kind) or kind() for kind in _HANDLERS}


def precision_mode(given: str | None) -> str:
    name = "mixed_precision"
    if given is None:
        name, given = environment.MIXED_PRECISION, environment.text(environment.MIXED_PRECISION) or "no"
    checks.unsupported(**{f"{name}='fp8' (it has {', '.join(DTYPES)})": given == "fp8"})
    return checks.choice(name, given, DTYPES)


def accumulation(
    steps: int, plugin: GradientAccumulationPlugin | None, global_batch_size: int | None
) -> GradientAccumulationPlugin:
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
    if plugin is not None and backend is not None:
        raise ConfigurationError("Pass dynamo_backend or dynamo_plugin, not both.")
    plugin = checks.instance(
        "dynamo_plugin", TorchDynamoPlugin(backend) if plugin is None else plugin, TorchDynamoPlugin
    )
    backend = plugin.backend or environment.text(environment.DYNAMO_BACKEND) or "no"
    if str(getattr(backend, "value", backend)).lower() == "no":
        return replace(plugin, backend="no")
    if not callable(backend):
        valid = [
            name for name in torch.compiler.list_backends(()) if not name.endswith(("TESTING_ONLY", "minifier_backend"))
        ]
        backend = checks.choice("dynamo_backend", backend, ["no", *valid])
    mode = plugin.mode or environment.text(environment.DYNAMO_MODE)
    mode = mode and checks.choice("The dynamo mode", mode, _COMPILE_MODES)
    if plugin.fullgraph is None and environment.switch(environment.DYNAMO_FULLGRAPH):
        plugin = replace(plugin, fullgraph=True)
    if plugin.dynamic is None and environment.switch(environment.DYNAMO_DYNAMIC):
        plugin = replace(plugin, dynamic=True)
    return replace(plugin, backend=backend, mode=None if mode == "default" else mode)


def project(directory: StrPath | None, config: ProjectConfiguration | None) -> ProjectConfiguration:
    if config is None:
        return ProjectConfiguration(directory)
    checks.instance("project_config", config, ProjectConfiguration)
    if config.project_dir is None:
        config.set_directories(directory)
    elif directory is not None and str(directory) != str(config.project_dir):
        raise ConfigurationError(
            f"project_dir is {str(directory)!r}, but project_config has {str(config.project_dir)!r}. Give one of them."
        )
    return config


def expected_trackers(directory: StrPath | None) -> str | None:
    """The trackers' state in the newest checkpoint by `checkpoint()`. A script that calls that calls `resume()`."""
    for path in catalog.newest_first(Path(directory).expanduser(), numbered_only=True) if directory else ():
        info: dict[str, Any] = catalog.info(path)
        if info.get("series") == "checkpoint":
            return info.get("trackers")
    return None


def rng_types(given: Sequence[str] | None, device: torch.device) -> list[str]:
    valid = dict.fromkeys(("generator", "torch", "cuda", "xpu", device.type))
    valid.pop("cpu", None)
    return [checks.choice("rng_types", name, valid) for name in ([given] if isinstance(given, str) else given or ())]


def scaler(mode: str, options: GradScalerKwargs, device: torch.device) -> torch.amp.GradScaler | None:
    return torch.amp.GradScaler(device.type, **options.to_kwargs()) if mode == "fp16" and options.enabled else None


def sharding_settings(
    plugin: FullyShardedDataParallelPlugin | None, config: ParallelismConfig | None, reproducible: bool
) -> tuple[FullyShardedDataParallelPlugin | None, ParallelismConfig | None]:
    if plugin is None and environment.switch("ACCELERATE_USE_FSDP"):
        plugin = FullyShardedDataParallelPlugin()
    if config is None and environment.switch("ACCELERATE_USE_PARALLELISM_CONFIG"):
        config = ParallelismConfig()
    if plugin is not None:
        checks.instance("fsdp_plugin", plugin, FullyShardedDataParallelPlugin)
    if config is not None:  # This checks the fields that were assigned later.
        config = replace(checks.instance("parallelism_config", config, ParallelismConfig))
    if reproducible and (plugin or (config and (config.dp_shard_enabled or config.tp_enabled))):
        raise ConfigurationError(
            "reproducible=True cannot train a sharded model, whose sums depend on the number of processes. Leave out "
            "one of the two: a sharded run still resumes bit for bit on the same layout."
        )
    return plugin, config


def grid(world: Runtime, plugin: FullyShardedDataParallelPlugin | None, config: ParallelismConfig | None) -> Topology:
    if config is not None and config.total_size > 1:  # Accelerate's files may hold one that arranges nothing.
        if config.total_size != world.size:
            raise ConfigurationError(
                f"dp_replicate_size={config.dp_replicate_size}, dp_shard_size={config.dp_shard_size} and "
                f"tp_size={config.tp_size} need {config.total_size} processes, but the job has {world.size}. Make them "
                "multiply to that."
            )
        return Topology(world, config.dp_replicate_size, config.dp_shard_size, config.tp_size)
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
