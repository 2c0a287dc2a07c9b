"""What each rank sends and reads in a sharded save and a resume, on 64 to 4,096 ranks.

The ranks are threads, and the key-value store is a dict that counts. The protocol and the files are the real ones.
"""

import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from paceline.checkpoint.find import share_of
from paceline.storage import codec, reader, sharded_tensors
from paceline.storage.choose import storage_for
from paceline.storage.coordination import SaveCoordinator
from paceline.storage.opened import OpenCheckpoint
from paceline.storage.writer import CheckpointWriter, Custodian, Snapshot

ROW = 16_384
"""Each rank holds one row of so many floats."""


class Rank:
    """A `Runtime`, as far as a save needs one."""

    timeout = 3600
    lock = threading.Lock()

    def __init__(self, rank: int, size: int, values: dict[str, Any]) -> None:
        self.rank, self.size, self.values = rank, size, values
        self.counts: Counter[str] = Counter()

    def token(self, name: str) -> str:
        return str(self.size)

    def store(self, prefix: str) -> "Store":
        return Store(self, prefix)


class Store:
    """A look is a request that only asks whether something has come. Their number depends on how long that takes."""

    def __init__(self, rank: Rank, prefix: str) -> None:
        self._values, self._counts, self._prefix = rank.values, rank.counts, f"{prefix}/"

    def _note(self, key: str, value: bytes = b"") -> bytes:
        self._counts.update(messages=1, bytes=len(self._prefix + key) + len(value))
        return value

    def set(self, key: str, value: Any) -> None:
        self._values[self._prefix + key] = self._note(key, value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        return self._note(key, self._values[self._prefix + key])

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return [self.get(key) for key in keys]

    def delete_key(self, key: str) -> None:
        self._values.pop(self._prefix + key, self._note(key))

    def check(self, keys: list[str]) -> bool:
        self._counts["looks"] += 1
        return all(self._prefix + key in self._values for key in keys)

    def add(self, key: str, amount: int) -> int:
        self._note(key) if amount else self._counts.update(looks=1)
        with Rank.lock:
            total = self._values[self._prefix + key] = self._values.get(self._prefix + key, 0) + amount
        return total


def save(rank: Rank, location: str) -> None:
    node = {"is": "sharded", "shard": "weight", "shape": [rank.size, ROW], "dtype": "torch.float32"}
    place = [[[rank.rank, rank.rank + 1]], [[0, ROW]]]
    shards = codec.Encoded({"state/weight": place}, {"state/weight": torch.full((1, ROW), float(rank.rank))})
    snapshot = Snapshot(own={sharded_tensors.PART: shards, "process": codec.encode({"rank": rank.rank}, "")})
    snapshot.shared["state"] = codec.Encoded(node)
    coordinator = SaveCoordinator(rank, "benchmark")
    draft = storage_for(location).begin(location, coordinator.token)
    writer = CheckpointWriter(location, draft, coordinator, rank.rank == 0, 600, None, Custodian())
    writer.arrive(needs_every_rank=True)
    writer.write(snapshot)


def files_read(location: str, rank: int, size: int, rows: int) -> tuple[int, int]:
    """How many files of shards one of `size` ranks verifies, and how many it opens for its rows."""
    with OpenCheckpoint(location) as checkpoint:
        own = share_of(checkpoint.files, range(size), rank, checkpoint.manifest.info["parts"])
        checkpoint.verify(own, reader.needed_by(checkpoint, rank))
        opened, read = [], checkpoint.read
        checkpoint.read = lambda file, in_part=False: opened.append(file) or read(file, in_part)
        first = rank * rows // size
        wanted = [[[first, (rank + 1) * rows // size]], [[0, ROW]]]
        assert reader.CheckpointReader(checkpoint, True, rank).part("state").read(wanted)[0, 0] == first
    return tuple(sum(name.startswith(sharded_tensors.PART) for name in names) for names in (own, opened))


def measure(size: int) -> None:
    values: dict[str, Any] = {}
    main, *others = ranks = [Rank(rank, size, values) for rank in range(size)]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(size) as pool:
        list(pool.map(save, ranks, [folder] * size))
        manifest = Path(folder, "paceline.json").stat().st_size
        same, half = (
            max(files_read(folder, at, now, size) for at in (0, now // 3, now - 1)) for now in (size, size // 2)
        )
    most = {name: max(rank.counts[name] for rank in others) for name in ("messages", "bytes", "looks")}
    cells = [size, *most.values(), main.counts["messages"], main.counts["bytes"], len(values), manifest]
    print("|", " | ".join([*(f"{cell:,}" for cell in cells), "{} / {}".format(*same), "{} / {}".format(*half)]), "|")


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.setswitchinterval(10)  # Otherwise thousands of threads spend their time asking for the interpreter's lock.
    print("| Ranks | Messages | Bytes | Looks | Main's messages | Main's bytes | Keys left | Manifest | Same | Half |")
    for count in map(int, sys.argv[1:] or (64, 256, 1024, 4096)):
        measure(count)
