"""Whose memory a batch is, and that it arrives as its collation made it."""

import collections
import dataclasses
import gc
import multiprocessing
import os
import subprocess
import sys
import types
from collections.abc import Mapping

import numpy as np
import pytest
import ranks
import torch
from batches import Filled
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from paceline import Accelerator, DataLoaderConfiguration


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples())


def refilled(buffer):
    for first in range(0, 12, 2):
        buffer[0], buffer[1] = first, first + 1
        yield buffer


def into(buffer):
    return lambda samples: torch.stack(samples, out=buffer)


PAIRS = [[first, first + 1] for first in range(0, 12, 2)]
REFILLING = {
    "collation": lambda: (Stream(lambda: torch.arange(12)), 2, into(torch.arange(2))),
    "tensor": lambda: (Stream(lambda: refilled(torch.arange(2))), 1, lambda samples: samples[0]),
    "array": lambda: (Stream(lambda: refilled(np.arange(2))), None, lambda sample: sample),
    "list": lambda: (Stream(lambda: refilled([0, 0])), None, lambda sample: sample),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", REFILLING)
def test_stream_may_fill_the_same_memory_for_each_batch(kind, workers):
    dataset, size, collate = REFILLING[kind]()
    loader = Accelerator().prepare(DataLoader(dataset, size, collate_fn=collate, num_workers=workers))
    assert [list(map(int, batch)) for batch in loader] == PAIRS


def test_collation_may_fill_the_same_memory_for_all_ranks():
    def work():
        def loader(rows=12, **options):
            return DataLoader(torch.arange(rows), 2, collate_fn=into(torch.arange(2)), **options)

        accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=True))
        dispatched = [accelerator.prepare(loader(num_workers=workers)) for workers in (0, 1)]
        return [
            [batch.tolist() for batch in it]
            for it in (*dispatched, Accelerator().prepare_data_loader(loader(), presharded=True))
        ]

    assert ranks.run(3, work) == [[PAIRS[rank::3], PAIRS[rank::3], PAIRS] for rank in range(3)]


def formed():
    for number in range(3):
        image = torch.full((2, 3, 4, 5), float(number)).to(memory_format=torch.channels_last)
        image.unpicklable = lambda: None
        yield image, torch.full((2,), float(number), requires_grad=True)


def form(batch):
    return [(it.tolist(), it.stride(), it.requires_grad, it.is_leaf) for it in batch]


@pytest.mark.parametrize("workers", [0, 1])
def test_finished_batches_keep_their_layout_and_gradients_on_every_rank(workers):
    def work():
        (batch,) = Accelerator().prepare(DataLoader(Stream(formed), None, num_workers=workers))
        return form(batch)

    assert ranks.run(3, work) == list(map(form, formed()))


class Weighted(list):
    def __init__(self, items, weight=1.0):
        super().__init__(items)
        self.weight = weight


class Named(Mapping):
    def __init__(self, columns, weight=None):
        self.columns, self.weight = columns, weight

    def __getitem__(self, key):
        return self.columns[key]

    def __iter__(self):
        return iter(self.columns)

    def __len__(self):
        return len(self.columns)


@pytest.mark.parametrize("dataset", [range(4), Stream(lambda: range(4))], ids=["map", "stream"])
@pytest.mark.parametrize("make", [lambda it: Weighted([it], 0.25), lambda it: Named({0: it}, 0.25)])
def test_users_containers_keep_their_attributes(dataset, make):
    loader = Accelerator().prepare(DataLoader(dataset, 2, collate_fn=lambda it: make(torch.tensor(it))))
    assert [(batch[0].tolist(), batch.weight) for batch in loader] == [([0, 1], 0.25), ([2, 3], 0.25)]


class Halved(Named):
    def __init__(self, rows, weight):
        super().__init__({"half": rows / 2, "rows": rows}, weight)


class Slotted(list):
    __slots__ = ("rest", "unset")

    def __init__(self, rows):
        super().__init__([rows])
        self.rest = rows[1:]


class Attributes(dict):
    __getattr__ = dict.__getitem__


class Itself(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


@dataclasses.dataclass
class Node:
    rows: torch.Tensor

    def __post_init__(self):
        self.relatives = {"itself": self, "rest": self.rows[1:]}


def after_adding(first, second):
    first += 100
    return second


CONTAINERS = {
    "constructor that computes": (lambda it: Halved(it, 3), lambda it: (it["half"], it["rows"], it.weight)),
    "slots": (Slotted, lambda it: (it[0], it.rest, hasattr(it, "unset"))),
    "keys as attributes": (lambda it: Attributes(x=it), lambda it: it.x),
    "its own attributes": (lambda it: Itself(x=it), lambda it: (it.x, it.update(y=1) or it.y)),
    "cycle": (Node, lambda it: (it.relatives["itself"] is it, it.relatives["rest"])),
    "views": (lambda it: (it, it[1:]), lambda it: after_adding(*it)),
    "expanded": (lambda it: it.expand(9, 2), lambda it: (it, it.stride())),
    "slice": (lambda it: it.repeat(9)[2:4], lambda it: it),
    "default": (lambda it: collections.defaultdict(list, x=it), lambda it: (it["x"], it["y"])),
    "read-only": (lambda it: types.MappingProxyType({"x": it}), lambda it: it["x"]),
    "ordered": (lambda it: collections.OrderedDict(b=it, a=1), lambda it: list(it.items())),
    "user's dict": (lambda it: collections.UserDict(x=it.numpy()), lambda it: it["x"]),
    "torch's tuples": (lambda it: (it.max(0), it.shape, pack_sequence([it])), lambda it: it),
    "parameter": (lambda it: torch.nn.Parameter(it.clone(), requires_grad=False), lambda it: it),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_copied_batch_behaves_as_torchs_own(kind):
    (make, use), fill = CONTAINERS[kind], into(torch.arange(2))
    loader = DataLoader(Stream(lambda: torch.arange(8)), 2, collate_fn=lambda samples: make(fill(samples)))
    prepared = Accelerator(device_placement=False).prepare(loader)
    assert [(type(it), repr(use(it))) for it in prepared] == [(type(it), repr(use(it))) for it in loader]


def test_moved_batch_may_refer_to_itself():
    loader = DataLoader(range(2), collate_fn=lambda it: Node(torch.tensor(it)))
    assert [it.rows.item() for it in Accelerator().prepare(loader)] == [0, 1]


@pytest.mark.parametrize("workers", [0, 1])
def test_columns_of_a_corpus_come_without_the_rest_of_it(workers):
    corpus = torch.arange(80_000).view(8, -1)
    loader = DataLoader(Stream(lambda: corpus[:, :20].split(5, 1)), None, num_workers=workers)
    got = list(Accelerator().prepare(loader))
    assert torch.equal(torch.cat(got, 1), corpus[:, :20])
    assert {it.untyped_storage().nbytes() for it in got} == {8 * 5 * 8}


def laid_out(samples):
    batch = default_collate(samples)
    return batch, batch.permute(0, 4, 1, 2, 3), batch[:, 1:, :, ::2], batch[0, 0].expand(3, -1, -1, -1)


@pytest.mark.parametrize("width", [3, 3000])
def test_tensors_of_any_layout_travel_without_dev_shm(monkeypatch, width):
    loader = DataLoader(list(torch.rand(6, 2, 3, 4, width)), 2, collate_fn=laid_out, num_workers=1)
    want = list(loader)
    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", None)
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", None)
    got = list(Accelerator().prepare(loader))
    assert list(map(form, got)) == list(map(form, want))
    assert all(it.detach_() is it for batch in got for it in batch)
    plain = Accelerator().prepare(DataLoader(loader.dataset, 2, num_workers=1))
    assert form(plain) == form(batch[0] for batch in want)


def test_tensor_that_torch_cannot_send_is_an_error_and_no_hang():
    loader = DataLoader(range(2), collate_fn=lambda _: torch.ones(1, requires_grad=True) * 2, num_workers=1)
    with pytest.raises(RuntimeError, match="non-leaf tensor"):
        list(Accelerator().prepare(loader))


def all_shared_bytes():
    paths = [entry.path for entry in os.scandir("/proc/self/fd") if "memfd:paceline" in os.path.realpath(entry.path)]
    return sum({it.st_ino: it.st_blocks * 512 for it in map(os.stat, paths)}.values())


def test_kept_batch_holds_only_its_own_memory():
    gc.collect()
    loader, kept = Accelerator().prepare(DataLoader(Filled(), 2, num_workers=2)), []
    for _ in range(3):
        for number, batch in enumerate(loader):
            if number == 1:
                kept.append(batch[0][:1])
    del batch
    assert 3 * 320_000 <= all_shared_bytes() < 4 * 320_000
    assert all(it.eq(2).all() for it in kept)


def test_batch_that_is_dropped_after_its_pass_stays_valid_in_a_forked_process():
    *_, (rows, ids) = Accelerator().prepare(DataLoader(Subset(Filled(), range(4)), 2, num_workers=1))
    context, holder = multiprocessing.get_context("fork"), [rows]
    dropped = context.Event()
    child = context.Process(target=lambda: os._exit(dropped.wait() and holder[0].ne(ids[:, None]).any().item()))
    child.start()
    del rows, holder[0]
    dropped.set()
    child.join()
    assert child.exitcode == 0


class Bank:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.rows[index, 0]


def test_batch_stays_valid_in_another_loaders_worker():
    source, bank = iter(Accelerator().prepare(DataLoader(Filled(), 2, num_workers=2))), Bank()
    bank.rows = next(source)[0]
    loader = Accelerator().prepare(DataLoader(bank, 2, num_workers=1, persistent_workers=True))
    first = [it.tolist() for it in loader]
    for bank.rows, _ in source:
        pass
    assert [it.tolist() for it in loader] == first == [[0, 1]]


def test_fork_server_serves_a_dataset_that_reads_globals_and_keeps_no_signal_blocked(tmp_path):
    (tmp_path / "job.py").write_text("""
import multiprocessing, signal
FACTOR = 1000
class Scaled:
    __len__ = lambda self: 2
    __getitem__ = lambda self, index: index * FACTOR
if __name__ == "__main__":
    from torch.utils.data import DataLoader
    from paceline import Accelerator
    context = multiprocessing.get_context("forkserver")
    context.Lock()
    print(*map(int, Accelerator().prepare(DataLoader(Scaled(), num_workers=1, multiprocessing_context=context))))
    with context.Pool(1) as pool:
        print(pool.apply(signal.pthread_sigmask, (signal.SIG_BLOCK, [])))
        pool.close()
        pool.join()
""")
    assert subprocess.check_output([sys.executable, tmp_path / "job.py"], text=True) == "0 1000\nset()\n"
