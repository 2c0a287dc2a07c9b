"""What Paceline knows of webdataset's pipelines. It does not import the package."""

import random
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from paceline.core import rng, torch_private

_SEEDED_HERE = "_paceline_seeds_this"


def split_by_node(dataset: Any) -> tuple[int, int] | None:
    """The rank and the number of ranks, if a pipeline divides its shards among those."""
    package = sys.modules.get("webdataset")
    if package is None or all(stage is not package.split_by_node for stage in _stages(dataset)):
        return None
    rank, size, _, _ = package.utils.pytorch_worker_info()
    return rank, size


def is_loader(value: Any) -> bool:
    """Whether this is a `WebLoader`: a pipeline that begins with a `DataLoader`."""
    return _is_pipeline(value) and isinstance(value.pipeline[0], DataLoader)


def settings(dataset: Any) -> dict[str, tuple[dict[str, Any], str]]:
    """The stages' counts of epochs and their seeds, by a name each: the dict that holds one, and its key there."""
    found = {}
    for number, stage in enumerate(_stages(dataset)):
        values = getattr(stage, "kw", None) or getattr(stage, "__dict__", {})
        for key in ("epoch", "seed"):
            if type(values.get(key)) is int:
                found[f"stage {number} {key}"] = values, key
    return found


def make_repeatable(dataset: Any, shared_key: int, own_key: int) -> None:
    """Seed the stages that would seed themselves by the clock. All workers have `shared_key` alike."""
    package = sys.modules.get("webdataset")
    if package is None:
        return
    stages = list(_stages(dataset))
    splitters = (package.split_by_node, package.split_by_worker)
    for number, stage in enumerate(stages):
        is_split_later = any(later in splitters for later in stages[number:])
        key = rng.derive(shared_key if is_split_later else own_key, number)
        is_ours = _SEEDED_HERE in getattr(stage, "__dict__", {})
        if isinstance(stage, package.ResampledShards) and (is_ours or not stage.deterministic):
            vars(stage).update({"deterministic": True, "seed": key, "epoch": -1, _SEEDED_HERE: True})
        elif _is_shuffle(stage) and (is_ours or not (stage.kw.get("rng") or stage.kw.get("seed") is not None)):
            stage.kw = stage.kw | {"rng": random.Random(key)}
            vars(stage)[_SEEDED_HERE] = True


def renew_workers(dataset: Any) -> None:
    """Have a `WebLoader` start its persistent workers again, from its pipeline as that is now."""
    if is_loader(dataset) and dataset.pipeline[0].persistent_workers:
        torch_private.drop_persistent_workers(dataset.pipeline[0])
        for values, key in settings(dataset).values():
            values[key] += key == "epoch"  # As the old workers' copies had counted on.


def allow_several_ranks(dataset: Any) -> None:
    """Take out the stage that refuses a job of several ranks, because Paceline divides the samples itself."""
    for pipeline in _pipelines(dataset):
        refusal = sys.modules["webdataset"].single_node_only
        pipeline.pipeline = [iter if stage is refusal else stage for stage in pipeline.pipeline]


def _is_shuffle(stage: Any) -> bool:
    function = getattr(stage, "f", None)
    return getattr(function, "__module__", "") == "webdataset.filters" and function.__name__ == "_shuffle"  # type: ignore[union-attr]


def _is_pipeline(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("webdataset"), "DataPipeline", ()))


def _stages(dataset: Any) -> Iterator[Any]:
    return (stage for pipeline in _pipelines(dataset) for stage in pipeline.pipeline)


def _pipelines(value: Any, depth: int = 6) -> list[Any]:
    """The pipelines in a dataset: itself, those that it mixes or wraps, and that of a `WebLoader`'s loader."""
    if not depth or "webdataset" not in sys.modules:
        return []
    parts: Any = ()
    if isinstance(value, list | tuple) and len(value) <= 1000:
        parts = value
    elif isinstance(value, DataLoader):
        parts = [value.dataset]
    elif hasattr(type(value), "__iter__"):
        parts = getattr(value, "__dict__", {}).values()
    inner = [pipeline for part in parts for pipeline in _pipelines(part, depth - 1)]
    return [*inner, value] if _is_pipeline(value) else inner
