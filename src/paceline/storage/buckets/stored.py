"""Reading one save from a bucket. Only files of tensors need torch."""

import io
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from paceline.core.errors import DamagedCheckpointError
from paceline.storage.base import Stored
from paceline.storage.buckets.client import Client
from paceline.storage.manifest import CHANGED, Checksum, Manifest, size_fault

_STRETCH = 32 << 20


class BucketStored(Stored):
    """A kept file is in memory, so checking and loading it takes one download."""

    def __init__(self, client: Client, location: str, manifest_name: str) -> None:
        self._client = client
        self._location = location
        url = f"{location}/{manifest_name}"
        data, _ = client.get(url)
        if data is None:
            raise DamagedCheckpointError(f"{url} is missing.")
        self.manifest = Manifest.parse(data, url)
        self._kept: dict[str, Any] = {}

    def copy_id(self) -> str:
        return self._location

    def faults(self, files: Iterable[str], keeps: Callable[[str], bool]) -> dict[str, str]:
        found = {name: self._download(name, keeps(name)) for name in files}
        return {name: fault for name, fault in found.items() if fault}

    def read(self, file: str, in_part: bool = False) -> Mapping[str, Any]:
        from paceline.storage import tensor_files

        if in_part and file not in self._kept:
            spans = tensor_files.spans(lambda start, stop: bytes(self._range(file, start, stop).numpy()))
            return {key: _RemoteTensor(self, file, span) for key, span in spans.items()}
        if file not in self._kept:
            self._require(file, self._download(file, keeps=True))
        if file.endswith(".bin"):
            return tensor_files.from_torch(io.BytesIO(self._kept[file].numpy()))
        return tensor_files.tensors_in(self._kept[file])

    @contextmanager
    def local_folder(self) -> Iterator[Path]:
        with TemporaryDirectory() as folder:
            self.copy_to(Path(folder))
            yield Path(folder)

    def copy_to(self, folder: Path) -> None:
        for name in self.manifest.files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as file:
                if name in self._kept:
                    file.write(self._kept[name].numpy())
                else:
                    self._require(name, self._download(name, keeps=False, write=file.write))

    def close(self) -> None:
        self._kept = {}

    def _url(self, name: str) -> str:
        return f"{self._location}/{self.manifest.path_of(name)}"

    def _require(self, name: str, fault: str | None) -> None:
        if fault:
            raise DamagedCheckpointError(f"{self._url(name)} {fault}.")

    def _range(self, name: str, start: int, stop: int) -> Any:
        data = _room(stop - start)
        try:
            for at in range(0, stop - start, _STRETCH):
                self._client.read_into(self._url(name), start + at, data.numpy().data[at : at + _STRETCH])
        except FileNotFoundError:
            self._require(name, "is missing")
        return data

    def _download(self, name: str, keeps: bool, write: Callable[[Any], Any] = len) -> str | None:
        entry = self.manifest.files[name]
        if fault := size_fault(self._client.size(self._url(name)), entry):
            return fault
        whole = _room(entry.size) if keeps else None
        room = memoryview(bytearray(min(entry.size, _STRETCH))) if whole is None else whole.numpy().data
        checksum = Checksum()
        for start in range(0, entry.size, _STRETCH):
            stretch = room[start if keeps else 0 :][: min(_STRETCH, entry.size - start)]
            try:
                self._client.read_into(self._url(name), start, stretch)
            except FileNotFoundError:
                return "is missing"
            checksum.add(stretch)
            write(stretch)
        if checksum.entry() != entry:
            return CHANGED
        if keeps:
            self._kept[name] = whole
        return None


class _RemoteTensor:
    """Slicing it downloads the rows that the slices touch."""

    def __init__(self, stored: BucketStored, file: str, span: Any) -> None:
        self._stored = stored
        self._file = file
        self._span = span

    def __getitem__(self, slices: tuple[slice, ...]) -> Any:
        span = self._span
        if not span.shape:
            return self._stored._range(self._file, span.start, span.stop).view(span.dtype).view(())
        first, last, _ = slices[0].indices(span.shape[0])
        row = math.prod(span.shape[1:]) * span.dtype.itemsize
        data = self._stored._range(self._file, span.start + first * row, span.start + last * row)
        return data.view(span.dtype).view(last - first, *span.shape[1:])[(slice(None), *slices[1:])]


def _room(size: int) -> Any:
    import torch

    return torch.empty(size, dtype=torch.uint8, device="cpu")
