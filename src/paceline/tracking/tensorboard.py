"""TensorBoard, through torch's `SummaryWriter`.

TensorBoard's own way to drop steps that come again is a purge event, which `SummaryWriter(purge_step=)` writes. That
hides every tag from one step on, which cannot be exact: of two tags at the checkpoint's step one may come again and
the other not, and tags may count in different units. So events are cut out of the files, as `files` describes.

A TensorBoard that is running has read those events already. For it, the next file begins with a purge from the first
step that lies above every event that stays.
"""

import importlib
import time
from collections.abc import Iterable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from paceline.config.options import StrPath
from paceline.core import torch_private
from paceline.tracking.builtin import RunPosition
from paceline.tracking.files import FileTracker, LogRecord
from paceline.tracking.general import on_main_process
from paceline.tracking.values import checked_step, flatten, warn_left_out

# An event is framed by its length and that one's checksum, and by its own checksum.
_HEADER_BYTES = 12
_FOOTER_BYTES = 4
_EVENT_FILES = "events.out.tfevents.*"
_HPARAMS = "hparams"


class TensorBoardTracker(FileTracker):
    """Writes TensorBoard's event files, on the main rank. `log_with="tensorboard"` makes one.

    `tracker` and `writer` are its `SummaryWriter`. It needs the package `tensorboard`.

    Args:
        run_name: The name of the run's folder.
        logging_dir: The local directory in which that folder is made.
        **kwargs: Passed to `torch.utils.tensorboard.SummaryWriter`.

    Raises:
        ConfigurationError: `logging_dir` is not a local path.
    """

    name = "tensorboard"
    _package = "tensorboard"
    _PICKLED = (*FileTracker._PICKLED, "_options")

    def __init__(self, run_name: str, logging_dir: StrPath, **kwargs: Any) -> None:
        super().__init__(run_name, logging_dir)
        self._options = kwargs

    @property
    def writer(self) -> Any:
        """The `SummaryWriter`, or None on a rank that does not log."""
        return self.tracker

    @on_main_process
    def log_images(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """Log a batch of images under each key. On other ranks than the main one it does nothing.

        Args:
            values: By key, a tensor, an array or a list of images. The channels come first, or last if only the
                last dimension is short enough to be them.
            step: The step that they belong to.
            **kwargs: Passed to `SummaryWriter.add_images`, such as `dataformats`.

        Raises:
            ConfigurationError: `step` is not a whole number.
        """
        step = checked_step(step)
        self._make_way(values, step or 0)
        for key, images in values.items():
            if isinstance(images, list | tuple):
                images = np.stack([np.asarray(image) for image in images])
            layout = {"dataformats": "NHWC"} if "dataformats" not in kwargs and _has_channels_last(images) else {}
            self.tracker.add_images(key, images, step, **layout, **kwargs)
        self.tracker.flush()

    def _open(self) -> Any:
        last_file = self._last_file()
        writer = importlib.import_module("torch.utils.tensorboard").SummaryWriter(str(self._folder), **self._options)
        self._ensure_file_after(last_file, writer)
        return writer

    def _last_file(self) -> Path | None:
        return max(self._folder.glob(_EVENT_FILES), default=None)

    def _ensure_file_after(self, last_file: Path | None, writer: Any) -> None:
        """Have the writer on a file that TensorBoard reads after `last_file`, whose purge would else hide its events.

        Files are read by name: by the second, and then by the host, the process and a counter, as texts.
        """
        torch_private.open_event_file(writer)
        if self._last_file() == last_file:
            writer.close()
            time.sleep(1 - time.time() % 1)
            torch_private.open_event_file(writer)

    def _configure(self, values: dict[str, Any]) -> None:
        super()._configure(values)
        for earlier in (self._folder / _HPARAMS).glob("*tfevents*"):
            self._keep_superseded(earlier, earlier.read_bytes())
            earlier.unlink()
        shown = {
            key: value if isinstance(value, int | float | str) else str(value) for key, value in flatten(values).items()
        }
        self.tracker.add_hparams(shown, {}, run_name=_HPARAMS)

    def _write(self, values: dict[str, Any], step: int | None, options: dict[str, Any]) -> None:
        self._make_way([*values, *(f"{key}/text_summary" for key in values)], step or 0)
        writer = self.tracker
        for key, value in values.items():
            if isinstance(value, int | float):
                writer.add_scalar(key, value, step, **options)
            elif isinstance(value, str):
                writer.add_text(key, value, step, **options)
            elif isinstance(value, dict) and all(isinstance(item, int | float) for item in flatten(value).values()):
                writer.add_scalars(key, flatten(value), step, **options)
            elif isinstance(value, np.ndarray) and np.isfinite(value).any():
                writer.add_histogram(key, value[np.isfinite(value)], step, **options)
            elif value is not None:
                warn_left_out(self.name, key, value)
        writer.flush()

    def _position(self) -> RunPosition:
        self._flush()
        return super()._position()

    def _flush(self) -> None:
        if self._handle is not None:
            self._handle.flush()  # The script may use the writer itself.

    def _records(self) -> Iterable[LogRecord]:
        self._flush()
        paths = sorted(path for path in self._folder.rglob(_EVENT_FILES) if path.parent != self._folder / _HPARAMS)
        records = [record for path in paths for record in _read_summaries(path) if record.time > self._since]
        return sorted(records, key=attrgetter("time"))

    def _begin_again(self, earlier: list[LogRecord], own: list[LogRecord]) -> None:
        """This job's events are written again after the purge, which can then hide every step of the earlier jobs."""
        moved = [record for record in own if record.path.parent == self._folder]
        events = [_read_event(record) for record in moved]
        self._remove(earlier + moved)
        for event in events:
            self.tracker.file_writer.add_event(event, event.step, event.wall_time)
        self.tracker.flush()

    def _remove(self, records: list[LogRecord]) -> None:
        if not records:
            return
        writer = self.tracker
        writer.close()
        super()._remove(records)
        purge_step = self._purge_step(records)
        self._ensure_file_after(self._last_file(), writer)
        if purge_step is not None:
            _purge(writer, purge_step)

    def _purge_step(self, removed: list[LogRecord]) -> int | None:
        """The lowest step from which a purge hides only removed events, if it hides any. Subfolders are other runs."""
        steps = [record.step for record in removed if record.path.parent == self._folder]
        if not steps:
            return None
        first = min(steps)
        last = max(steps)
        for path in sorted(self._folder.glob(_EVENT_FILES), reverse=True):
            for record in _read_summaries(path):
                if record.step >= last:
                    return None
                first = max(first, record.step + 1)
        return first

    def _close(self, discard: bool) -> None:
        self._handle.close()


def _has_channels_last(images: Any) -> bool:
    return bool(images.ndim == 4 and images.shape[1] > 4 >= images.shape[3])


def _event_messages() -> Any:
    return importlib.import_module("tensorboard.compat.proto.event_pb2")


def _purge(writer: Any, step: int) -> None:
    """Write the event of `purge_step`, twice: one of TensorBoard's readers ignores the first that it meets."""
    messages = _event_messages()
    restart = messages.SessionLog(status=messages.SessionLog.START)
    for _ in range(2):
        writer.file_writer.add_event(messages.Event(session_log=restart), step)
    writer.flush()


def _read_event(record: LogRecord) -> Any:
    with record.path.open("rb") as file:
        file.seek(record.start)
        framed = file.read(record.size)
    return _event_messages().Event.FromString(framed[_HEADER_BYTES:-_FOOTER_BYTES])


def _read_summaries(path: Path) -> Iterator[LogRecord]:
    """The events in a file that hold values, up to where a kill cut it."""
    parse = _event_messages().Event.FromString
    end = path.stat().st_size
    start = 0
    with path.open("rb") as file:
        while length := int.from_bytes(file.read(_HEADER_BYTES)[:8], "little"):
            size = _HEADER_BYTES + length + _FOOTER_BYTES
            if start + size > end:
                return
            event = parse(file.read(length + _FOOTER_BYTES)[:length])
            if tags := tuple(value.tag for value in event.summary.value):
                yield LogRecord(path, start, size, event.wall_time, event.step, tags)
            start += size
