"""webdataset and litdata, as they are."""

import io
import tarfile
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

from paceline import Accelerator

SAMPLES = 72


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from litdata.streaming.cache import Cache

    folder = tmp_path_factory.mktemp("streams")
    for shard in range(6):
        with tarfile.open(folder / f"part{shard}.tar", "w") as tar:
            for value in range(12 * shard, 12 * shard + 12):
                entry = tarfile.TarInfo(f"{value:03}.txt")
                entry.size = len(str(value))
                tar.addfile(entry, io.BytesIO(str(value).encode()))
    cache = Cache(str(folder / "chunks"), chunk_size=6)
    for value in range(SAMPLES):
        cache[value] = value
    cache.done()
    cache.merge()
    return folder


def number(sample):
    return int(sample["txt"])


def web(kind, folder, **options):
    import webdataset as wds

    files = str(folder / "part{0..5}.tar")
    if kind == "resampled":  # Ten shards in an epoch, so that two epochs do not draw the same by chance.
        return DataLoader(
            wds.WebDataset(files, resampled=True, shardshuffle=False).map(number).with_epoch(120), 4, **options
        )
    splitting = {} if kind == "unsplit" else {"nodesplitter": wds.split_by_node}
    data = wds.WebDataset(files, shardshuffle=4, detshuffle=kind == "detshuffle", **splitting)
    data = data.compose(wds.detshuffle(6, initial=6)) if kind == "detshuffle" else data.shuffle(6)
    if kind == "WebLoader":
        return wds.WebLoader(data.map(number), batch_size=4, **options)
    return DataLoader(data.map(number), 4, **options)


def lit(kind, folder, **options):
    import litdata

    data = litdata.StreamingDataset(str(folder / "chunks"), shuffle=True)
    return (litdata.StreamingDataLoader if kind == "own loader" else DataLoader)(data, batch_size=4, **options)


KINDS = [
    *((web, kind) for kind in ("shuffle", "detshuffle", "unsplit", "resampled", "WebLoader")),
    *((lit, kind) for kind in ("torch's loader", "own loader")),
]


def epochs_and_resume(make, kind, folder, options):
    def build():
        loader = make(kind, folder, **options)  # Before the accelerator, as many scripts have it.
        return Accelerator().prepare(loader)

    def rest(loader):
        return [batch.tolist() for batch in loader]

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Length of IterableDataset")
        loader = build()
        first = rest(loader)
        second, states = zip(*((batch.tolist(), loader.state_dict()) for batch in loader), strict=True)
        between = loader.state_dict()
        third = rest(loader)
        resumed = build()
        resumed.load_state_dict(states[0])
        assert [rest(resumed), rest(resumed)] == [list(second[1:]), third]
        resumed = build()
        resumed.load_state_dict(between)
        assert rest(resumed) == third
    assert first != list(second)
    return [sample for batch in second for sample in batch]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize(("make", "kind"), KINDS)
def test_one_process_resumes_in_mid_epoch(folder, make, kind, options):
    if kind == "detshuffle" and options == {"num_workers": 2}:
        options = {}  # As under torch's loader, workers that do not persist shuffle each epoch alike.
    samples = epochs_and_resume(make, kind, folder, options)
    assert kind == "resampled" or sorted(samples) == list(range(SAMPLES))


@pytest.mark.parametrize(("make", "kind"), [entry for entry in KINDS if entry[1] != "resampled"])
def test_three_ranks_get_each_sample_once_and_resume(reused_ranks, folder, make, kind):
    parts = reused_ranks.run(3, epochs_and_resume, make, kind, folder, {})
    assert sorted(sample for part in parts for sample in part) == list(range(SAMPLES))


def test_litdata_has_the_order_of_its_own_loader(folder):
    plain = lit("own loader", folder)
    loader = Accelerator().prepare(lit("own loader", folder))
    for _ in range(2):
        assert torch.equal(torch.cat(list(loader)), torch.cat(list(plain)))


@pytest.mark.parametrize(("version", "is_replayed"), [("3.6.0", True), ("5.1.0", True), ("5.2.0", False)])
def test_interleaved_stream_of_an_older_datasets_is_read_again(monkeypatch, version, is_replayed):
    import datasets

    read = []

    def build():
        parts = [datasets.Dataset.from_dict({"x": range(at, at + 12)}).to_iterable_dataset(2) for at in (0, 100)]
        stream = datasets.interleave_datasets(parts).map(lambda row: read.append(row["x"]) or row)
        return Accelerator().prepare(DataLoader(stream, 4))

    monkeypatch.setattr(datasets, "__version__", version)
    loader = build()
    batches, states = zip(*((batch["x"].tolist(), loader.state_dict()) for batch in loader), strict=True)
    resumed = build()
    resumed.load_state_dict(states[2])
    read.clear()
    assert [batch["x"].tolist() for batch in resumed] == list(batches[3:])
    assert (0 in read) == is_replayed
