"""Datasets, samplers and loaders as people write them. A sample is `id + noise`, with the noise below 1."""

import itertools
import random

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

N = 23


def noise():
    return (torch.rand(()).item() + np.random.rand() + random.random()) / 4


def ids(batches):
    return [int(value) for batch in batches for value in batch]


def as_list(batch):
    return (batch["i"] if isinstance(batch, dict) else batch).reshape(-1).tolist()


def noisy_collate(samples):
    values = [sample["i"] if isinstance(sample, dict) else sample for sample in samples]
    return torch.tensor(values, dtype=torch.float64) + torch.rand(len(values)) / 8


class Augmented(Dataset):
    def __init__(self, length=N):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index + noise()


class Batched(Augmented):
    def __getitems__(self, indices):
        return [index + noise() for index in indices]


class Epochal(Augmented):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return index + self.epoch / 10


class OwnGenerator(Augmented):
    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __getitem__(self, index):
        return index + torch.rand((), generator=self.generator).item() / 2

    def state_dict(self):
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])


class Unsized:
    """Draws from the global generator as it goes."""

    def __iter__(self):
        left = list(range(N))
        while left:
            yield left.pop(random.randrange(len(left)))


class ByEpoch:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return N

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).permutation(N))


class NumpySampler:
    def __init__(self):
        self.rng = np.random.default_rng()

    def __iter__(self):
        return iter(self.rng.permutation(N).tolist())


class Counting:
    """Keeps its position and its own epoch, and goes on from them."""

    def __init__(self):
        self.position = self.turn = 0

    def __iter__(self):
        while self.position < N:
            self.position += 1
            yield (self.position * 5 + self.turn) % N
        self.position, self.turn = 0, self.turn + 1

    def state_dict(self):
        return {"position": self.position, "turn": self.turn}

    def load_state_dict(self, state):
        self.position, self.turn = state["position"], state["turn"]


class Restarting:
    """Starts from 0 unless it has just been given a state, as torchdata's samplers do."""

    def __init__(self):
        self.given = self.position = 0

    def __iter__(self):
        self.position, self.given = self.given, 0
        for index in range(self.position, N):
            self.position += 1
            yield index

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.given = state["position"]


class Buckets:
    def __iter__(self):
        order = iter(torch.randperm(N).tolist())
        for size in itertools.cycle((3, 1, 4, 2)):
            if not (batch := list(itertools.islice(order, size))):
                return
            yield batch


def lane():
    worker = get_worker_info()
    return (worker.id, worker.num_workers) if worker else (0, 1)


class Stream(IterableDataset):
    def __init__(self, values=range(N)):
        self.values = list(values)

    def __iter__(self):
        first, step = lane()
        mine = self.values[first::step]
        random.shuffle(mine)
        return (value + noise() for value in mine)


class Seekable(IterableDataset):
    def __init__(self, length=N):
        self.length, self.position, self.turn, self.reads = length, 0, 0, 0

    def __iter__(self):
        first, step = lane()
        while (value := first + self.position * step) < self.length:
            self.position += 1
            self.reads += 1
            yield value + noise() / 2 + self.turn / 20
        self.position, self.turn = 0, self.turn + 1

    def state_dict(self):
        return {"position": self.position, "turn": self.turn}

    def load_state_dict(self, state):
        self.position, self.turn = state["position"], state["turn"]


class RestartingStream(Restarting, IterableDataset):
    def __iter__(self):
        first, step = lane()
        return (value for value in super().__iter__() if value % step == first)


class Buffered(Seekable):
    """Its state leaves out the samples in its buffer."""

    def __iter__(self):
        source = super().__iter__()
        while buffer := list(itertools.islice(source, 7)):
            yield from reversed(buffer)


class Files(IterableDataset):
    """Its state omits the order of its files, which it draws from the global generator."""

    position = 0

    def __iter__(self):
        first, step = lane()
        files = [range(start, min(start + 8, N)) for start in range(0, N, 8)][first::step]
        random.shuffle(files)
        for value in list(itertools.chain(*files))[self.position :]:
            self.position += 1
            yield value
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class OwnShuffle(IterableDataset):
    def __init__(self):
        self.rng = random.Random(1)

    def __iter__(self):
        first, step = lane()
        return iter(self.rng.sample(range(N), N)[first::step])


def add_noise(rows):
    return {"i": [value + noise() for value in rows["i"]]}


class Tagged(DataLoader):
    def __init__(self, tag, **options):
        super().__init__(Augmented(), 3, shuffle=True, **options)
        self.tag = tag


def hf_rows(length=N, start=0):
    import datasets

    return datasets.Dataset.from_dict({"i": list(range(start, start + length))})


def hf_stream(shards):
    return hf_rows().to_iterable_dataset(num_shards=shards)


def hf_interleaved():
    import datasets

    parts = [hf_rows(12).to_iterable_dataset(4), hf_rows(11, 12).to_iterable_dataset(4)]
    return datasets.interleave_datasets(parts, stopping_strategy="all_exhausted_without_replacement")


def hf_by_node(rank, size):
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(hf_stream(6), rank, size)


def torchdata(**options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Augmented(), 3, shuffle=True, **options)


def lopsided(rank, size):
    """Rank 0 has most of the data and, of three ranks, the last has none."""
    return [range(N), range(0)][rank > 0] if size == 1 else [range(18), range(18, N), range(0)][rank]


def seeded():
    return torch.Generator().manual_seed(5)


# Each takes the rank, the number of ranks and the loader's options.
MAP_STYLE = {
    "sequential": lambda r, n, **o: DataLoader(Augmented(), 3, **o),
    "shuffled": lambda r, n, **o: DataLoader(Augmented(), 3, shuffle=True, collate_fn=noisy_collate, **o),
    "drop_last": lambda r, n, **o: DataLoader(Augmented(), 3, shuffle=True, drop_last=True, **o),
    "generator": lambda r, n, **o: DataLoader(Augmented(), 3, shuffle=True, generator=seeded(), **o),
    "replacement": lambda r, n, **o: DataLoader(
        Augmented(), 3, sampler=RandomSampler(range(N), True, 20, seeded()), **o
    ),
    "weighted": lambda r, n, **o: DataLoader(
        Augmented(), 3, sampler=WeightedRandomSampler(range(1, N + 1), N, False), **o
    ),
    "subset sampler": lambda r, n, **o: DataLoader(Augmented(40), 3, sampler=SubsetRandomSampler(range(N)), **o),
    "subset": lambda r, n, **o: DataLoader(Subset(Augmented(40), range(N)), 3, shuffle=True, **o),
    "getitems": lambda r, n, **o: DataLoader(Batched(), 3, shuffle=True, **o),
    "unsized sampler": lambda r, n, **o: DataLoader(Augmented(), 3, sampler=Unsized(), **o),
    "set_epoch": lambda r, n, **o: DataLoader(Epochal(), 3, sampler=ByEpoch(), **o),
    "numpy sampler": lambda r, n, **o: DataLoader(Augmented(), 3, sampler=NumpySampler(), **o),
    "stateful sampler": lambda r, n, **o: DataLoader(Augmented(), 3, sampler=Counting(), **o),
    "restarting sampler": lambda r, n, **o: DataLoader(Augmented(), 3, sampler=Restarting(), **o),
    "buckets": lambda r, n, **o: DataLoader(Augmented(), batch_sampler=Buckets(), **o),
    "unbatched": lambda r, n, **o: DataLoader(torch.arange(N), None, sampler=BatchSampler(Unsized(), 3, False), **o),
    "stateful dataset": lambda r, n, **o: DataLoader(OwnGenerator(r), 3, shuffle=True, **o),
    "datasets": lambda r, n, **o: DataLoader(hf_rows(), 3, shuffle=True, collate_fn=noisy_collate, **o),
    "subclass": lambda r, n, **o: Tagged("tag", **o),
    "torchdata": lambda r, n, **o: torchdata(**o),
    "distributed": lambda r, n, **o: DataLoader(Augmented(), 3, sampler=DistributedSampler(range(N), n, r), **o),
    "presharded map": lambda r, n, **o: DataLoader(Subset(Augmented(), lopsided(r, n)), 2, **o),
}
STREAMS = {
    "stream": lambda r, n, **o: DataLoader(Stream(), 3, collate_fn=noisy_collate, **o),
    "stateful stream": lambda r, n, **o: DataLoader(Seekable(), 3, collate_fn=noisy_collate, **o),
    "restarting stream": lambda r, n, **o: DataLoader(RestartingStream(), 3, **o),
    "buffered stream": lambda r, n, **o: DataLoader(Buffered(), 3, **o),
    "shuffled files": lambda r, n, **o: DataLoader(Files(), 3, **o),
    "datasets batched map": lambda r, n, **o: DataLoader(
        hf_stream(2).map(add_noise, batched=True, batch_size=5), 3, **o
    ),
    "datasets 1 shard": lambda r, n, **o: DataLoader(hf_stream(1), 3, **o),
    "datasets 7 shards": lambda r, n, **o: DataLoader(hf_stream(7).map(lambda row: {"i": row["i"] + noise()}), 3, **o),
    "datasets buffer": lambda r, n, **o: DataLoader(
        hf_stream(6).shuffle(1, buffer_size=6), 3, collate_fn=noisy_collate, **o
    ),
    "datasets interleaved": lambda r, n, **o: DataLoader(hf_interleaved(), 3, **o),
    "datasets by node": lambda r, n, **o: DataLoader(hf_by_node(r, n), 3, **o),
    "presharded stream": lambda r, n, **o: DataLoader(Stream(lopsided(r, n)), 2, **o),
}
KINDS = MAP_STYLE | STREAMS
WHOLE = [kind for kind in KINDS if kind not in ("drop_last", "replacement")]
"""The kinds that give each of the N samples once."""


def prepare(accelerator, kind, **options):
    loader = KINDS[kind](accelerator.process_index, accelerator.num_processes, **options)
    return accelerator.prepare_data_loader(loader, presharded=kind.startswith("presharded"))
