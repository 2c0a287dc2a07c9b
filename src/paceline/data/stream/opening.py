"""What a stream of another library needs each time that a worker opens it, and torch's loader would have done."""

from typing import Any

import torch
from torch.utils.data import IterDataPipe, get_worker_info, graph_settings

from paceline.core import rng
from paceline.data.stream import web_shards


def prepare(dataset: Any, shared_key: int, own_key: int, part: int, parts: int) -> None:
    """This rank reads `part` of `parts`. All their workers have `shared_key` alike."""
    web_shards.make_repeatable(dataset, shared_key, own_key)
    web_shards.renew_workers(dataset)
    if parts == 1:
        web_shards.allow_several_ranks(dataset)
    if not isinstance(dataset, IterDataPipe):
        return
    worker = get_worker_info()
    readers = parts * (worker.num_workers if worker else 1)
    graph_settings.apply_sharding(dataset, readers, part + parts * (worker.id if worker else 0))
    if readers > 1:  # They must shuffle alike, or samples are lost and repeated.
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(rng.derive(shared_key, "open")))
