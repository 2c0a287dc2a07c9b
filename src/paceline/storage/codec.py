"""State as JSON plus tensors, which loads without running any code.

Numbers, text, None and lists stand for themselves. Any other value is a *node*: an object whose entry "is" names its
type, and whose "key", if it has one, names a tensor. The tags and the entries are a part of the stored format.
"""

import base64
import collections
import datetime
import pathlib
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from paceline.core import composite, dtensor, threads, ties, torch_private
from paceline.core.errors import CheckpointError

_STORED_DTYPES = {
    getattr(torch, name)
    for name in (
        *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
        *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"),
    )
}
_WORTH_A_THREAD = 1 << 20
_JSON = (type(None), bool, int, float, str)
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
# For each tag: the type, a function to JSON, and one back.
_VALUES: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "bytes": (bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "complex": (complex, lambda number: [number.real, number.imag], lambda parts: complex(*parts)),
    "range": (range, lambda span: [span.start, span.stop, span.step], lambda parts: range(*parts)),
    "path": (type(pathlib.Path()), str, pathlib.Path),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    "device": (torch.device, str, torch.device),
    "dtype": (torch.dtype, str, _DTYPES.__getitem__),
}
_VALUE_TAGS = {kind: tag for tag, (kind, _, _) in _VALUES.items()}


@dataclass
class Encoded:
    """A value as JSON, and the tensors that the JSON refers to."""

    structure: Any = None
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    pickled: list[str] = field(default_factory=list)
    """The values that only pickle can store."""
    sharded: dict[str, torch.Tensor] = field(default_factory=dict)
    """The tensors of which each rank stores its own piece."""


def encode(value: Any, name: str) -> Encoded:
    """The tensors in the result are the caller's own, not copies. Those at the top of a dict keep their keys."""
    encoder = _Encoder(name)
    encoder.result.structure = encoder.encode(value, "")
    return encoder.result


def decode(
    structure: Any, tensors: Mapping[str, torch.Tensor], weights_only: bool, copy: bool, sharded: Callable[[Any], Any]
) -> Any:
    """Without `copy`, the result refers to `tensors`, which may be a mapping of a file."""
    decoder = _Decoder(tensors, weights_only, copy, sharded)
    value = decoder.decode(structure)
    decoder.fill()
    return value


def with_ties(state: Encoded) -> dict[str, torch.Tensor]:
    """An encoded dict's tensors, with a tied one under each of its names."""
    named = {
        name: node["key"]
        for name, node in state.structure["pairs"]
        if isinstance(node, dict) and node["is"] == "tensor"
    }
    return {**state.tensors, **{name: state.tensors[key] for name, key in named.items()}}


class _Encoder:
    def __init__(self, name: str) -> None:
        self.name = name
        self.result = Encoded()
        self._keys: dict[tuple[Any, ...], str] = {}

    def encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind in _JSON:
            return value
        if kind is list:
            return self._items(value, path)
        if kind in (torch.Tensor, torch.nn.Parameter):
            return self._tensor(value, path)
        if kind in _COLLECTIONS.values():
            return {"is": kind.__name__, "items": self._items(value, path)}
        if kind is collections.deque:
            return {"is": "deque", "items": self._items(value, path), "limit": value.maxlen}
        if kind in _MAPPINGS.values():
            return {"is": kind.__name__, "pairs": self._pairs(value, path)}
        if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
            return {"is": "defaultdict", "pairs": self._pairs(value, path), "factory": value.default_factory.__name__}
        if kind in _VALUE_TAGS:
            return {"is": _VALUE_TAGS[kind], "value": _VALUES[_VALUE_TAGS[kind]][1](value)}
        return self._other(value, path)

    def _other(self, value: Any, path: str) -> Any:
        is_array = type(value) is np.ndarray
        if (is_array or isinstance(value, np.generic)) and value.dtype.kind in "biufcSU" and value.itemsize:
            data = torch.from_numpy(np.frombuffer(bytearray(value.tobytes()), np.uint8))
            tag = "array" if is_array else "scalar"
            return {"is": tag, "dtype": value.dtype.str, "shape": list(value.shape), "key": self._store(data, path)}
        if dtensor.is_sharded(value):
            key = self._store(dtensor.summed(value), path, self.result.sharded)
            return {"is": "sharded", "shard": key, "shape": list(value.shape), "dtype": str(value.dtype)}
        if composite.is_one(value):
            return {"is": "composite tensor", "items": self._items(composite.taken_apart(value), path)}
        return self._pickle(value, path)

    def _items(self, values: Any, path: str) -> list[Any]:
        return [
            item if type(item) in _JSON else self.encode(item, f"{path}/{index}") for index, item in enumerate(values)
        ]

    def _pairs(self, mapping: Any, path: str) -> list[Any]:
        prefix = f"{path}/" if path else ""
        return [
            [self.encode(key, f"{prefix}key"), self.encode(item, f"{prefix}{key}")] for key, item in mapping.items()
        ]

    def _tensor(self, value: torch.Tensor, path: str) -> Any:
        if value.is_meta:
            raise CheckpointError(
                f"{self.name}: {path} is on the meta device, and has no values to save. Load it first or, if it is "
                "offloaded, use save_model."
            )
        tensor = value.detach()
        node: dict[str, Any]
        if tensor.is_sparse:
            # Coalescing would change the order of later sums.
            indices, values = torch_private.sparse_parts(tensor)
            node = {"is": "sparse", "shape": list(tensor.shape), "coalesced": tensor.is_coalesced()}
            return node | {"items": self._items([indices, values], path)}
        if tensor.is_complex() and tensor.layout == torch.strided:
            return {"is": "complex tensor", "items": self._items([torch.view_as_real(tensor.resolve_conj())], path)}
        if tensor.layout != torch.strided or tensor.is_nested or tensor.dtype not in _STORED_DTYPES:
            return self._pickle(tensor.cpu(), path)
        node = {"is": "tensor", "key": self._store(tensor, path)}
        if not tensor.is_contiguous():
            # Fused optimizers need a state laid out as its parameter is.
            node["order"] = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
        if type(value) is torch.nn.Parameter:
            node["parameter"] = value.requires_grad
        return node

    def _store(self, tensor: torch.Tensor, path: str, among: dict[str, torch.Tensor] | None = None) -> str:
        among = self.result.tensors if among is None else among
        identity = ties.identity(tensor)
        if (key := self._keys.get(identity)) is None:
            key = path.encode(errors="replace").decode() or "value"
            while key in among or key.startswith("__"):
                key = f"+{key}"
            self._keys[identity] = key
            among[key] = tensor
        return key

    def _pickle(self, value: Any, path: str) -> Any:
        what = f"{self.name}: {path or 'the state'} is a {type(value).__module__}.{type(value).__qualname__}"
        try:
            data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
            raise CheckpointError(f"{what}, which cannot be saved ({error}). Keep it out of the state_dict.") from error
        self.result.pickled.append(what)
        return {
            "is": "pickle",
            "what": what,
            "key": self._store(torch.frombuffer(bytearray(data), dtype=torch.uint8), path),
        }


class _Decoder:
    def __init__(
        self, tensors: Mapping[str, torch.Tensor], weights_only: bool, copy: bool, sharded: Callable[[Any], Any]
    ) -> None:
        self._tensors = tensors
        self._weights_only = weights_only
        self._copy = copy
        self._sharded = sharded
        self._to_fill: list[tuple[torch.Tensor, torch.Tensor]] = []

    def fill(self) -> None:
        """Make the large copies, several at a time: a launched rank's torch has one thread."""
        threads.in_parallel(torch.inference_mode()(lambda pair: pair[0].copy_(pair[1])), self._to_fill)
        self._to_fill = []

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        tag = node["is"]
        if "pairs" in node:
            items = {self.decode(key): self.decode(value) for key, value in node["pairs"]}
            return (
                collections.defaultdict(_FACTORIES[node["factory"]], items)
                if "factory" in node
                else _MAPPINGS[tag](items)
            )
        if "items" in node:
            return self._collection(tag, node, self.decode(node["items"]))
        if "value" in node:
            return _VALUES[tag][2](node["value"])
        if tag == "sharded":
            return self._sharded(node)
        return self._from_tensor(tag, node, self._tensors[node["key"]])

    def _from_tensor(self, tag: str, node: dict[str, Any], tensor: torch.Tensor) -> Any:
        if tag == "tensor":
            return self._tensor(node, tensor)
        if tag in ("array", "scalar"):
            array = np.frombuffer(bytearray(tensor.numpy()), node["dtype"]).reshape(node["shape"])
            return array if tag == "array" else array[()]
        if self._weights_only:
            raise CheckpointError(
                f"{node['what']}, and loading that runs code from the checkpoint. If you trust it, pass "
                "weights_only=False."
            )
        return pickle.loads(tensor.numpy().tobytes())

    def _collection(self, tag: str, node: dict[str, Any], items: list[Any]) -> Any:
        if tag == "deque":
            return collections.deque(items, node["limit"])
        if tag in ("sparse", "complex tensor", "composite tensor"):
            self.fill()
        if tag == "composite tensor":
            return composite.put_together(*items)
        if tag == "sparse":
            return torch.sparse_coo_tensor(
                items[0], items[1], node["shape"], is_coalesced=node["coalesced"], check_invariants=True
            )
        if tag == "complex tensor":
            return torch.view_as_complex(items[0].contiguous())
        return _COLLECTIONS[tag](items)

    def _tensor(self, node: dict[str, Any], tensor: torch.Tensor) -> torch.Tensor:
        if self._copy:
            order = node.get("order", range(tensor.ndim))
            stored = tensor
            tensor = torch.empty_permuted(stored.shape, list(order), dtype=stored.dtype, device="cpu")
            if stored.nbytes < _WORTH_A_THREAD:
                tensor.copy_(stored)
            else:
                self._to_fill.append((tensor, stored))
        return torch.nn.Parameter(tensor, node["parameter"]) if "parameter" in node else tensor
