"""What the ranks settle about a loader when it is prepared: how it is split, that their data agrees, and its seed."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from paceline.core import rng
from paceline.core.errors import ConfigurationError, DataWarning, warn
from paceline.core.fingerprint import fingerprint
from paceline.data import held, huggingface, sampling, selection
from paceline.data.distribution import USE_PRESHARDED
from paceline.data.loader_options import LoaderOptions
from paceline.data.spec import LoaderSpec, describe
from paceline.data.split_tables import are_parts_of_a_table
from paceline.data.state import Order
from paceline.data.stream import lit_chunks, web_shards
from paceline.data.user_state import SamplerState, has_state
from paceline.data.workers.pool import unchanged
from paceline.distributed import objects
from paceline.distributed.topology import Topology


@dataclass(frozen=True, slots=True)
class _RankReport:
    seed: int
    steps: int | None
    """Of data that this rank has for itself, if their number is known."""
    facts: dict[str, Any]
    """What must be equal on all ranks, under a name for the error."""
    rngs: list[Any]
    knows_rank: bool


def as_data_loader(loader: Any) -> Any:
    """torch's loader of the same batches, for webdataset's and litdata's own. Any other is returned as it is."""
    if web_shards.is_loader(loader):
        return DataLoader(loader, batch_size=None, collate_fn=unchanged)
    return lit_chunks.as_stock_loader(loader)


def recognise(loader: DataLoader[Any], options: LoaderOptions, topology: Topology) -> LoaderOptions:
    """Note how the user has split the data by rank already, and what else is special. Every rank must call this."""
    runtime = topology.data
    options = replace(options, custom_iter=_custom_iter(loader), prepared_on=(runtime.rank, runtime.size))
    options = replace(options, held_seed=objects.share(topology.world, _held_seed(loader)))
    if options.reproducible:
        options = replace(options, sharing=topology.axes["dp_shard"])
    samplers = [sampler for sampler in sampling.all_samplers(loader) if isinstance(sampler, DistributedSampler)]
    sampler = samplers[0] if samplers else None
    if options.presharded or not _is_split_for_this_rank(loader.dataset, sampler, topology):
        return options
    is_stock = sampling.behaves_like(sampler, DistributedSampler) and sampler is sampling.index_source(loader)[0]
    if is_stock and options.custom_iter is None:
        return replace(options, owns_sampler=True)
    if sampler is not None and sampler.total_size > len(sampler.dataset):  # type: ignore[arg-type]
        warn(
            f"{type(sampler).__name__} repeats samples to give all processes equally many, and in this loader "
            "Paceline cannot tell which, so gather_for_metrics counts them twice. Use a sampler that does not split.",
            DataWarning,
        )
    return replace(options, presharded=runtime.size > 1)


def agree(loader: DataLoader[Any], options: LoaderOptions, topology: Topology, ordinal: int) -> tuple[int, int | None]:
    """The loader's seed and, if each rank has its own data, the most steps that any has. Every rank must call this."""
    runtime = topology.data
    spec = describe(loader, options, runtime, {})
    seed = _propose_seed(spec, ordinal)
    samplers = SamplerState(sampling.all_samplers(loader))
    if topology.batch.size > 1:
        seed, rngs = objects.share(topology.batch, (seed, samplers.rng_states()))
        samplers.set_rngs(rngs)
    if runtime.size == 1:
        return seed, None
    has_own_data = spec.distribution.has_own_data
    steps = spec.source.count_steps() if has_own_data and spec.source.has_length() else None
    own = _RankReport(seed, steps, _facts(spec), samplers.rng_states(), _knows_rank(loader.dataset, runtime.rank))
    reports = objects.exchange(runtime, own)
    if cause := _first_difference([report.facts for report in reports]):
        spec.distribution.report_other_data(cause)
    if has_own_data:
        counts = [report.steps for report in reports if report.steps is not None]
        return reports[0].seed, max(counts) if len(counts) == len(reports) else None
    if isinstance(loader.dataset, IterableDataset) and all(report.knows_rank for report in reports):
        kind = type(loader.dataset).__name__
        warn(f"{kind} knows its rank, but Paceline takes it for the whole stream. {USE_PRESHARDED}", DataWarning)
    samplers.set_rngs(reports[0].rngs)
    return reports[0].seed, None


def _held_seed(loader: DataLoader[Any]) -> int | None:
    generators = [*held.find(loader.dataset, has_state).values(), *held.find(loader.collate_fn).values()]
    return fingerprint(list(map(held.state_of, generators))) >> 1 if generators else None


def _custom_iter(loader: DataLoader[Any]) -> DataLoader[Any] | None:
    """The loader, if it has to be read through its own `__iter__`. Reports what of it cannot be kept."""
    if getattr(loader, "next_iter_state", None) is not None:
        raise ConfigurationError(
            "This StatefulDataLoader was given a torchdata state, which Paceline cannot continue exactly. "
            "Prepare a loader without one, and load a state that a prepared loader saved."
        )
    if not sampling.behaves_like(loader, DataLoader):
        warn(
            f"{type(loader).__name__} has an __iter__ of its own, so it is read as a stream of finished batches: by "
            "the main process unless it is split by rank, and again from the start of the epoch on a resume, which "
            "is exact only with the same num_workers and no persistent workers. To avoid that, move the work into "
            "collate_fn.",
            DataWarning,
        )
        return loader
    if not loader.in_order:
        warn(
            "in_order=False cannot be resumed exactly, so the prepared loader gives its batches in order.", DataWarning
        )
    return None


def _is_split_for_this_rank(dataset: Any, sampler: DistributedSampler[Any] | None, topology: Topology) -> bool:
    """Raises if the data is split for another place. A split into one part, or on one process, is just data."""
    runtime = topology.data
    part = (sampler.rank, sampler.num_replicas) if sampler is not None else _own_part(dataset, topology)
    if part is None:
        return are_parts_of_a_table(dataset, runtime)
    if part == (runtime.rank, runtime.size):
        return True
    if part[1] == 1 or topology.world.size == 1:
        return False
    names = "data_parallel_rank" if topology.batch.size > 1 else "process_index and num_processes"
    raise ConfigurationError(
        f"The data is split as part {part[0]} of {part[1]}, but this is process {runtime.rank} of {runtime.size}. "
        f"Split it by accelerator.{names}, or not at all. {USE_PRESHARDED}"
    )


def _own_part(dataset: Any, topology: Topology) -> tuple[int, int] | None:
    """The rank and the number of ranks, if a stream of a known library divides itself."""
    return (
        huggingface.split_by_node(dataset)
        or web_shards.split_by_node(dataset)
        or lit_chunks.split_by_node(dataset, topology.world.rank)
    )


def _propose_seed(spec: LoaderSpec, ordinal: int) -> int:
    data_seed = spec.options.config.data_seed
    if spec.source.order is Order.SEEDABLE:
        return torch.initial_seed() if data_seed is None else data_seed
    if data_seed is None and spec.loader.generator is not None:
        data_seed = spec.loader.generator.initial_seed()
    return rng.draw() if data_seed is None else rng.derive(data_seed, ordinal)


def _facts(spec: LoaderSpec) -> dict[str, Any]:
    dataset = spec.loader.dataset
    facts: dict[str, Any] = {"whether it is split by rank": spec.distribution.has_own_data}
    if not spec.options.presharded or huggingface.split_by_node(dataset):
        facts["the fingerprint of its own shuffle or subset"] = selection.selection(dataset)
    if spec.distribution.has_own_data:
        return facts
    return facts | spec.source.facts() | {"the fingerprint of all its indices": selection.long_selection(dataset)}


def _first_difference(facts_by_rank: list[dict[str, Any]]) -> str | None:
    names = {name: None for facts in facts_by_rank for name in facts}
    for name in names:
        values = [facts.get(name) for facts in facts_by_rank]
        if any(value != values[0] for value in values):
            return f"The processes were given different data: {name} is {values}."
    return None


def _knows_rank(dataset: Any, rank: int) -> bool:
    methods: list[Any] = [getattr(type(dataset), name, None) for name in ("__init__", "__iter__")]
    if any("get_rank" in method.__code__.co_names for method in methods if hasattr(method, "__code__")):
        return True
    values = [getattr(dataset, name, None) for name in ("rank", "process_index", "global_rank")]
    return any(isinstance(value, int) and value == rank for value in values)
