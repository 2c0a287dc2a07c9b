"""The most memory that this process adds during a block, by Linux's own high-water mark."""

import ctypes
import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Peak:
    megabytes = 0.0

    def restart(self) -> None:
        """Forget the peak so far. What the block holds now still counts."""
        _give_back()
        Path("/proc/self/clear_refs").write_text("5")


@contextmanager
def peak_memory() -> Iterator[Peak]:
    peak = Peak()
    peak.restart()
    before = _megabytes("VmRSS")
    yield peak
    peak.megabytes = _megabytes("VmHWM") - before


def _give_back() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def _megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6
