"""One rank's work in a step, in simulated jobs of 8 to 8,192 ranks.

The code is the real one, and plays one rank. Where that would talk to others, a stand-in counts the bytes.
"""

import os
import statistics
import sys
import time
from collections import Counter
from itertools import islice
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from paceline import DataLoaderConfiguration
from paceline.data import distribution, spec
from paceline.data.loader_options import LoaderOptions
from paceline.data.map_style import index_steps, order
from paceline.data.sampling import Sampling
from paceline.data.state import Order, Position, Step
from paceline.distributed import process, wire
from paceline.training.strategies import fsdp_checks

BATCH = 8
SAMPLES = 10**9
STEPS = 300


def planned(ranks: int, micro_batches: int | None, ranks_read: int = 1):
    """The steps of a shuffled epoch, as the last rank plans them."""
    options = LoaderOptions(
        DataLoaderConfiguration(),
        global_batch_size=micro_batches and micro_batches * ranks * BATCH,
        is_training_loader=bool(micro_batches),
    )
    runtime = SimpleNamespace(rank=ranks - 1, size=ranks)
    plan = spec.describe(DataLoader(range(SAMPLES), BATCH), options, runtime, {}).plan
    indices = order.open_order(
        Sampling(Order.SHUFFLED, range(SAMPLES), BATCH, False), plan, None, 1, Position(), None, ranks_read
    )
    return index_steps.after(plan, Order.SHUFFLED, indices, Position(), 0)


def planning(ranks: int, micro_batches: int | None) -> float:
    """Microseconds for a step: its plan, this rank's indices, and what the loop asks of its info."""
    steps = planned(ranks, micro_batches)
    rounds = []
    for _ in range(5):
        start = time.thread_time()
        for deal, info, _ in islice(steps, STEPS):
            assert len(deal[ranks - 1].indices) == BATCH and info.places[ranks - 1] and not (info.uneven or info.padded)
        rounds.append((time.thread_time() - start) / STEPS)
    return 1e6 * statistics.median(rounds)


def dispatch(ranks: int) -> tuple[int, float]:
    """The bytes that a rank gets with a batch of 8 numbers, and the main rank's microseconds for packing them."""
    _, info, position = next(planned(ranks, 2, ranks_read=ranks))
    step = Step(dict.fromkeys(range(ranks), torch.zeros(BATCH)), info, position)
    start = time.thread_time()
    messages = [wire.pack(distribution._message(step, rank)) for rank in range(1, ranks)]
    return max(map(len, messages)), 1e6 * (time.thread_time() - start) / len(messages)


def fsdp_bytes(ranks: int) -> int:
    """What a rank puts into collectives for the checks of a micro-batch, with 1,000 parameters."""
    group = SimpleNamespace(rank=0, size=ranks, host_group=lambda: None)
    with mock.patch.object(dist, "all_reduce") as all_reduce:
        fsdp_checks.check_same_units(group, 1)
        fsdp_checks.used_on_any_rank(group, 1, range(1000), 1000, may_differ=True)
    return sum(call.args[0].nbytes for call in all_reduce.call_args_list)


class CountingStore(dist.Store):
    """A gloo group that waited for another rank would fail on it."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def set(self, key: str, value: bytes) -> None:
        self.counts.update(requests=1, bytes=len(key) + len(value))


def side_group(ranks: int) -> str:
    """A rank's requests to the store as gloo starts, and their bytes."""
    store = CountingStore()
    with process.starting_gloo(ranks):
        if not os.environ.get("TORCH_GLOO_LAZY_INIT"):
            return "connects at once"
        dist.ProcessGroupGloo(store, ranks - 1, ranks)
    return f"{store.counts['requests']} / {store.counts['bytes']}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Ranks | Planning | With a global batch | Dispatch: bytes | Packing | FSDP's checks | Side group |")
    for count in map(int, sys.argv[1:] or (8, 64, 1024, 8192)):
        size, packing = dispatch(count)
        cells = [f"{count:,}", f"{planning(count, None):.0f}", f"{planning(count, 2):.0f}", size, f"{packing:.0f}"]
        print("|", " | ".join(map(str, [*cells, f"{fsdp_bytes(count):,}", side_group(count)])), "|")
