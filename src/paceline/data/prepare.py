"""What the ranks settle about a loader when it is prepared."""

import operator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from paceline.core import rng
from paceline.core.errors import ConfigurationError, DataWarning, warn
from paceline.data import huggingface, spec
from paceline.data.spec import Layout, LoaderOptions
from paceline.data.user_state import SamplerState
from paceline.distributed import objects, topology
from paceline.distributed.process import Runtime

_PRESHARDED = "If each process is meant to have its own part, use prepare_data_loader(loader, presharded=True)."


@dataclass(frozen=True, slots=True)
class _Facts:
    seed: int
    steps: int | None
    contents: dict[str, Any]
    """What must be equal on all ranks, under a name for the error."""
    generators: list[Any]
    knows_rank: bool


def recognise(loader: DataLoader[Any], options: LoaderOptions, runtime: Runtime) -> LoaderOptions:
    """Note how the user has split the data by rank already, and what else is special about the loader."""
    if getattr(loader, "next_iter_state", None) is not None:
        raise ConfigurationError(
            "This StatefulDataLoader was given a torchdata state, which Paceline cannot continue exactly. "
            "Prepare a loader without one, and load a state that a prepared loader saved."
        )
    if not spec.behaves_like(loader, DataLoader):
        warn(
            f"{type(loader).__name__} has an __iter__ of its own, so it is read as a stream of finished batches: by "
            "the main process unless it is split by rank, and again from the start of the epoch on a resume, which "
            "is exact only with the same num_workers and no persistent workers. To avoid that, move the work into "
            "collate_fn.",
            DataWarning,
        )
        options = replace(options, custom_iter=loader)
    elif not loader.in_order:
        warn(
            "in_order=False cannot be resumed exactly, so the prepared loader gives its batches in order.", DataWarning
        )
    options = replace(options, prepared_on=(runtime.rank, runtime.size))
    samplers = spec.all_samplers(loader)
    distributed = next((it for it in samplers if isinstance(it, DistributedSampler)), None)
    part = (
        (distributed.rank, distributed.num_replicas)
        if distributed is not None
        else huggingface.split_by_node(loader.dataset)
    )
    if part is None and not options.presharded and _are_parts_of_a_table(loader.dataset, runtime):
        part = options.prepared_on
    one = 1 in (part[1], runtime.size + bool(topology.row_of(runtime))) if part else False
    if part is None or options.presharded or (part != options.prepared_on and one):
        return options
    if part != options.prepared_on:
        raise ConfigurationError(
            f"The data is split as part {part[0]} of {part[1]}, but this is process {runtime.rank} of {runtime.size}. "
            "Split it by "
            f"accelerator.{'data_parallel_rank' if topology.row_of(runtime) else 'process_index and num_processes'}, or "
            f"not at all. {_PRESHARDED}"
        )
    stock = spec.behaves_like(distributed, DistributedSampler) and distributed is spec.index_source(loader)[0]
    if stock and options.custom_iter is None:
        return replace(options, owns_sampler=True)
    if distributed is not None and distributed.total_size > len(distributed.dataset):  # type: ignore[arg-type]
        warn(
            f"{type(distributed).__name__} repeats samples to give all processes equally many, and in this loader "
            "Paceline cannot tell which, so gather_for_metrics counts them twice. Use a sampler that does not split.",
            DataWarning,
        )
    return replace(options, presharded=runtime.size > 1)


def agree(loader: DataLoader[Any], options: LoaderOptions, runtime: Runtime, ordinal: int) -> tuple[int, int | None]:
    """The loader's seed and, if the ranks read their own data, the most steps that any of them has."""
    layout = spec.describe(loader, options, runtime)
    seed = _propose_seed(loader, options, layout, ordinal)
    state = SamplerState(spec.all_samplers(loader))
    if (row := topology.row_of(runtime)) is not None:
        seed, generators = objects.share(row, (seed, state.generator_states()))
        state.set_generators(generators)
    if runtime.size == 1:
        return seed, None
    dataset: Any = loader.dataset
    knows_rank = _knows_rank(dataset, runtime.rank)
    own = _Facts(
        seed, _steps(loader, options, layout), _contents(loader, options, layout), state.generator_states(), knows_rank
    )
    facts = objects.exchange(runtime, own)
    for name in {name: None for fact in facts for name in fact.contents}:
        values = [fact.contents.get(name) for fact in facts]
        if any(value != values[0] for value in values):
            cause = f"The processes were given different data: {name} is {values}."
            if not layout.dispatch:
                raise ConfigurationError(
                    f"{cause} Samples would be lost and repeated. Build it alike on each, with one seed for any "
                    f"shuffle or random split. {_PRESHARDED}"
                )
            warn(f"{cause} Only the main process's is read. {_PRESHARDED}", DataWarning)
            break
    if layout.split:
        steps = [fact.steps for fact in facts]
        return facts[0].seed, None if None in steps else max(step or 0 for step in steps)
    if isinstance(dataset, IterableDataset) and all(fact.knows_rank for fact in facts):
        warn(
            f"{type(dataset).__name__} knows its rank, but Paceline takes it for the whole stream. {_PRESHARDED}",
            DataWarning,
        )
    state.set_generators(facts[0].generators)
    return facts[0].seed, None


def _are_parts_of_a_table(dataset: Any, runtime: Runtime) -> bool:
    """Whether `split_dataset_by_node` made each rank's `datasets.Dataset`. It leaves no mark to go by."""
    if runtime.size == 1 or not huggingface.is_table(dataset):
        return False
    own = huggingface.selected_rows(dataset)
    reports = objects.exchange(
        runtime, (huggingface.can_have_split(), len(dataset), huggingface.end_rows(dataset), own[:1000])
    )
    imported, lengths, ends, heads = zip(*reports, strict=True)
    ends = tuple(end for end in ends if end is not None)
    if not all(imported) or max(lengths) - min(lengths) > 1 or len(set(ends)) < len(ends):
        return False
    overlaps = any(np.isin(head, own).any() for rank, head in enumerate(heads) if rank != runtime.rank)
    return not any(objects.exchange(runtime, overlaps))


def _propose_seed(loader: DataLoader[Any], options: LoaderOptions, layout: Layout, ordinal: int) -> int:
    data_seed = options.config.data_seed
    if layout.order == spec.SEEDABLE:
        return torch.initial_seed() if data_seed is None else data_seed
    if data_seed is None and loader.generator is not None:
        data_seed = loader.generator.initial_seed()
    return rng.draw() if data_seed is None else rng.derive(data_seed, ordinal)


def _steps(loader: DataLoader[Any], options: LoaderOptions, layout: Layout) -> int | None:
    sized = loader.dataset if layout.is_stream else layout.sampler
    if not layout.split or layout.sharded_here or operator.length_hint(sized, -1) < 0:
        return None
    return layout.count_steps(loader, options)


def _contents(loader: DataLoader[Any], options: LoaderOptions, layout: Layout) -> dict[str, Any]:
    dataset: Any = loader.dataset
    contents: dict[str, Any] = {"whether it is split by rank": layout.split}
    if not options.presharded or huggingface.split_by_node(dataset):
        contents["the fingerprint of its own shuffle or subset"] = spec.selection(dataset)
    if layout.split:
        return contents
    contents["the batch size"] = layout.batch_size
    if not layout.is_stream:
        contents["the dataset's length"] = len(dataset) if hasattr(dataset, "__len__") else None
        contents["the fingerprint of its first and last row"] = huggingface.end_rows(dataset)
    return contents


def _knows_rank(dataset: Any, rank: int) -> bool:
    names = ("rank", "process_index", "global_rank")
    methods: list[Any] = [getattr(type(dataset), name, None) for name in ("__init__", "__iter__")]
    used = {name for method in methods if hasattr(method, "__code__") for name in method.__code__.co_names}
    return "get_rank" in used or any(
        isinstance(it := getattr(dataset, name, None), int) and it == rank for name in names
    )
