"""The process that talks to object stores. It runs as a script, and imports nothing of Paceline's.

Once a process has used obstore, obstore hangs in every process that is forked from it, such as a loader's worker or a
rank of `notebook_launcher`. So the training process never does.

Requests come on stdin and answers leave on stdout, as *frames*: a length, and that many bytes. A request is a frame of
JSON and, for a write, frames of data up to an empty one. An answer is a frame of JSON and, for a read, one of data.
The process ends with its stdin, and an upload that is cut short leaves no object.
"""

import functools
import json
import os
import signal
import struct
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

_PART = 8 << 20
_MOST_PARTS = 9000


def _frame() -> bytes:
    length = sys.stdin.buffer.read(8)
    data = sys.stdin.buffer.read(struct.unpack("<Q", length)[0]) if len(length) == 8 else b""
    if len(length) < 8 or len(data) < struct.unpack("<Q", length)[0]:
        raise EOFError
    return data


@functools.cache
def _store(bucket: str) -> Any:
    from obstore.store import from_url

    options: Any = {"allow_http": True, "timeout": timedelta(seconds=60)}
    settings: dict[str, Any] = {"client_options": options, "retry_config": {"max_retries": 3}}
    if bucket.startswith("s3:") and (endpoint := os.environ.get("AWS_ENDPOINT_URL_S3")):
        settings["endpoint"] = endpoint
    return from_url(bucket, **settings)


def _version(meta: Any) -> dict[str, Any]:
    return {name: meta[name] for name in ("e_tag", "version") if meta[name] is not None}


def _answer(request: dict[str, Any], data: Iterator[bytes]) -> tuple[Any, list[Any]]:
    store = _store(request["bucket"])
    key = request["key"]
    match request["operation"]:
        case "list":
            found = store.list_with_delimiter(key)
            return {"folders": list(found["common_prefixes"]), "objects": _described(found["objects"])}, []
        case "walk":
            return _described(store.list(key, chunk_size=1000).collect()), []
        case "head":
            return store.head(key)["size"], []
        case "get":
            result = store.get(key)
            return _version(result.meta), [result.bytes()]
        case "range":
            starts = list(range(request["start"], request["stop"], _PART))
            return None, store.get_ranges(key, starts=starts, ends=[*starts[1:], request["stop"]], coalesce=0)
        case "put" if request["size"] <= _PART or request["mode"] != "overwrite":
            return _version(store.put(key, b"".join(data), mode=request["mode"], use_multipart=False)), []
        case "put":
            part = max(_PART, request["size"] // _MOST_PARTS)
            return _version(store.put(key, data, chunk_size=part, max_concurrency=4)), []
        case _:
            store.delete(request["keys"])
            return None, []


def _described(objects: Any) -> dict[str, Any]:
    return {one["path"]: [one["size"], one["last_modified"].timestamp()] for one in objects}


def main() -> None:
    """Answer requests until the training process is gone."""
    # A scheduler signals every process of a job, and the save that follows needs this one.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP"):
        signal.signal(getattr(signal, name, signal.SIGINT), signal.SIG_IGN)
    output = sys.stdout.buffer
    while True:
        request = json.loads(_frame())
        data = iter(_frame, b"") if request["operation"] == "put" else iter(())
        try:
            value, chunks = _answer(request, data)
            answer = {"value": value}
        except Exception as error:
            chunks = []
            answer = {"error": type(error).__name__, "text": str(error)}
        for _ in data:
            pass
        for frame in ([json.dumps(answer).encode()], chunks):
            output.write(struct.pack("<Q", sum(map(len, frame))))
            output.writelines(frame)
        output.flush()


if __name__ == "__main__":
    try:
        main()
    except (EOFError, BrokenPipeError):
        os._exit(0)
