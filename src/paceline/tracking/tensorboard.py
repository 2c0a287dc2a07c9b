"""TensorBoard, through torch's `SummaryWriter`."""

import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from paceline.config.options import StrPath
from paceline.tracking.files import FileTracker, Record
from paceline.tracking.general import on_main_process
from paceline.tracking.values import checked_step, flat, left_out

# An event is framed by its length and that one's checksum, and by its own checksum.
_HEAD, _FOOT = 12, 4
_HPARAMS = "hparams"


class TensorBoardTracker(FileTracker):
    """Writes event files to `logging_dir/run_name`. `kwargs` go to `SummaryWriter`."""

    name = "tensorboard"
    _package = "tensorboard"

    def __init__(self, run_name: str, logging_dir: StrPath, **kwargs: Any) -> None:
        super().__init__(run_name, logging_dir)
        self._options = kwargs

    @property
    def writer(self) -> Any:
        return self.tracker

    @on_main_process
    def log_images(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """Log a batch of images under each key. `kwargs` go to `SummaryWriter.add_images`."""
        step = checked_step(step)
        self._make_way(values, step or 0)
        for key, images in values.items():
            if isinstance(images, list | tuple):
                images = np.stack([np.asarray(it) for it in images])
            last = "dataformats" not in kwargs and images.ndim == 4 and images.shape[1] > 4 >= images.shape[3]
            self.tracker.add_images(key, images, step, **({"dataformats": "NHWC"} if last else {}), **kwargs)
        self.tracker.flush()

    def _open(self) -> Any:
        return importlib.import_module("torch.utils.tensorboard").SummaryWriter(str(self._folder), **self._options)

    def _configure(self, values: dict[str, Any]) -> None:
        super()._configure(values)
        for earlier in (self._folder / _HPARAMS).glob("*tfevents*"):
            self._keep(earlier, earlier.read_bytes())
            earlier.unlink()
        shown = {key: it if isinstance(it, int | float | str) else str(it) for key, it in flat(values).items()}
        self.tracker.add_hparams(shown, {}, run_name=_HPARAMS)

    def _write(self, values: dict[str, Any], step: int | None, options: dict[str, Any]) -> None:
        self._make_way([*values, *(f"{key}/text_summary" for key in values)], step or 0)
        writer = self.tracker
        for key, value in values.items():
            if isinstance(value, int | float):
                writer.add_scalar(key, value, step, **options)
            elif isinstance(value, str):
                writer.add_text(key, value, step, **options)
            elif isinstance(value, dict) and all(isinstance(it, int | float) for it in flat(value).values()):
                writer.add_scalars(key, flat(value), step, **options)
            elif isinstance(value, np.ndarray) and np.isfinite(value).any():
                writer.add_histogram(key, value[np.isfinite(value)], step, **options)
            elif value is not None:
                left_out(self.name, key, value)
        writer.flush()

    def _position(self) -> dict[str, Any]:
        if self._handle is not None:
            self._handle.flush()  # The script may use the writer itself.
        return super()._position()

    def _records(self) -> Iterator[Record]:
        parse = importlib.import_module("tensorboard.compat.proto.event_pb2").Event.FromString
        found = []
        for path in sorted(self._folder.rglob("events.out.tfevents.*")):
            end, start = path.stat().st_size * (path.parent != self._folder / _HPARAMS), 0
            with path.open("rb") as file:
                while (length := int.from_bytes(file.read(_HEAD)[:8], "little")) and (
                    start + (size := _HEAD + length + _FOOT) <= end
                ):
                    event = parse(file.read(length + _FOOT)[:length])
                    if event.wall_time > self._since and (tags := tuple(it.tag for it in event.summary.value)):
                        found.append(Record(path, start, size, event.wall_time, event.step, tags))
                    start += size
        return iter(sorted(found, key=lambda it: it.time))

    def _close(self, discard: bool) -> None:
        if self._handle is not None:
            self._handle.close()  # Its next use opens a new file.
