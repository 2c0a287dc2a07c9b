"""Putting off the large writes of a `Trainer`'s save: their tensors are copied at once, and written later."""

import copy
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from paceline.compat.trainer import private
from paceline.core import nested, ties
from paceline.storage.background import HostBuffers, Spares
from paceline.storage.codec import Encoded

_WORTH_BYTES = 1 << 16


class DeferredWrites:
    """Its host memory is reused from one save to the next."""

    def __init__(self) -> None:
        self.spares = Spares()
        self._buffers: dict[str, HostBuffers] = defaultdict(partial(HostBuffers, self.spares))
        self._waiting: list[Callable[[], None]] = []

    @contextmanager
    def into(self, folder: Path) -> Iterator[None]:
        """Put off what this thread writes inside the folder with `torch.save` and with safetensors."""
        self._waiting = []
        with ExitStack() as stack:
            for module, name in [(torch, "save"), *private.safetensors_writers()]:
                write = partial(self._write, folder, threading.get_ident(), getattr(module, name))
                stack.enter_context(private.replaced(module, name, write))
            yield
        self.spares.free()

    def run(self) -> None:
        """Make the writes. Any thread may call this."""
        while self._waiting:
            self._waiting.pop(0)()

    def _write(self, folder: Path, thread: int, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        padded: tuple[Any, ...] = (*args, None, None)
        value, file = padded[:2]
        is_inside = isinstance(file, str | os.PathLike) and Path(file).absolute().is_relative_to(folder)
        tensors = nested.tensors(value) if is_inside and threading.get_ident() == thread else []
        are_plain = all(ties.is_plain(tensor) or not tensor.numel() for tensor in tensors)
        if not are_plain or sum(tensor.nbytes for tensor in tensors) < _WORTH_BYTES:
            return stock(*args, **kwargs)
        distinct = {ties.identity(tensor): tensor for tensor in tensors}
        copies = Encoded(tensors={str(number): tensor for number, tensor in enumerate(distinct.values())})
        self._buffers[str(Path(file).absolute().relative_to(folder))].copy({"": copies})
        copy_of = dict(zip(distinct, copies.tensors.values(), strict=True))
        frozen = copy.deepcopy(value, {id(tensor): copy_of[ties.identity(tensor)] for tensor in tensors})
        self._waiting.append(partial(stock, frozen, Path(file).absolute(), *args[2:], **kwargs))
        return None
