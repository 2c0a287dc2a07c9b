"""Requests to an object store, through `helper` processes. Failures are `OSError`s that hold no credential."""

import json
import os
import re
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from paceline.config import environment
from paceline.core import system

_HELPER = str(Path(__file__).with_name("helper.py"))
_SETTINGS = ("AWS_", "GOOGLE_", "AZURE_", "SERVICE_ACCOUNT")
_SECRET = re.compile("KEY|SECRET|TOKEN|PASSWORD|SAS")
_SOURCES_OF_CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_", "AWS_SKIP_SIGNATURE")

Version = dict[str, Any]


class ConflictError(OSError):
    """The object is not the one that a conditional write expected."""


class _PassingError(OSError):
    """Trying again may help."""


class Listing(NamedTuple):
    """What lies directly under a prefix, by name."""

    folders: list[str]
    modified: dict[str, float]
    """Of each object, in seconds since 1970."""


class _Helper:
    """One process, which serves one thread at a time."""

    def __init__(self, settings: dict[str, str]) -> None:
        self.settings = settings
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-P", _HELPER]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with system.blocked(system.signals("SIGINT", "SIGTERM", "SIGUSR1")):
            self._process: Any = subprocess.Popen(command, env=variables, **pipes)
        _all.add(self)

    def ask(self, request: dict[str, Any], chunks: Iterable[Any] | None, into: Any) -> tuple[dict[str, Any], Any]:
        """The answer, and its data."""
        self._send(json.dumps(request).encode())
        if chunks is not None:
            for chunk in filter(len, chunks):
                self._send(chunk)
            self._send(b"")
        return json.loads(self._receive(None)), self._receive(into)

    def close(self, is_own: bool = True) -> None:
        """End the process. One that a fork has inherited is only let go of."""
        _all.discard(self)
        self._process.stdin.close()
        self._process.stdout.close()
        if is_own:
            self._process.kill()
            self._process.wait()
        else:
            self._process.returncode = 0

    def _send(self, data: Any) -> None:
        for rest in (memoryview(struct.pack("<Q", len(data))), memoryview(data)):
            while rest:
                rest = rest[self._process.stdin.write(rest) :]

    def _receive(self, into: Any) -> Any:
        (size,) = struct.unpack("<Q", self._fill(bytearray(8)))
        return self._fill(into if into is not None and len(into) == size else bytearray(size))

    def _fill(self, buffer: Any) -> Any:
        rest = memoryview(buffer)
        while rest:
            if not (count := self._process.stdout.readinto(rest)):
                raise BrokenPipeError
            rest = rest[count:]
        return buffer


_all: set[_Helper] = set()
_idle: list[_Helper] = []


def _forget() -> None:
    _idle.clear()
    for helper in list(_all):
        helper.close(is_own=False)


system.after_fork(_forget)


def _idle_helper() -> _Helper:
    settings = environment.starting_with(*_SETTINGS)
    while True:
        try:
            helper = _idle.pop()
        except IndexError:
            return _Helper(settings)
        if helper.settings == settings:
            return helper
        helper.close()


class Client:
    """Its methods take URLs as `checked_location` gives them. Any thread may call them."""

    def __init__(self, patience: float | None = None) -> None:
        """Passing errors are retried for `patience` seconds."""
        self._patience = patience

    def list(self, url: str) -> Listing:
        """One level."""
        found, _ = self._ask(url, "list")
        modified = {key.rpartition("/")[2]: moment for key, (_, moment) in found["objects"].items()}
        return Listing([key.rpartition("/")[2] for key in found["folders"]], modified)

    def sizes(self, url: str) -> dict[str, int]:
        """Of all objects under a prefix, by their paths below it."""
        found, _ = self._ask(url, "walk")
        return {key.removeprefix(f"{_split(url)[1]}/"): size for key, (size, _) in found.items()}

    def size(self, url: str) -> int | None:
        """None if there is no such object."""
        try:
            return int(self._ask(url, "head")[0])
        except FileNotFoundError:
            return None

    def get(self, url: str) -> tuple[bytes | None, Version | None]:
        """A small object and its version, or twice None."""
        try:
            version, data = self._ask(url, "get")
        except FileNotFoundError:
            return None, None
        return bytes(data), version

    def read_into(self, url: str, start: int, buffer: Any) -> None:
        """Fill a buffer of bytes from this offset on."""
        if len(buffer) and self._ask(url, "range", into=buffer, start=start, stop=start + len(buffer))[1] is not buffer:
            raise FileNotFoundError(f"{url} has become shorter while it was read.")

    def put(self, url: str, size: int, chunks: Callable[[], Iterable[Any]]) -> None:
        """Write an object of about `size` bytes. `chunks` is called for each attempt."""
        self._ask(url, "put", chunks, size=size, mode="overwrite")

    def swap(self, url: str, data: bytes, expected: Version | None) -> Version:
        """Write a small object if it has that version or, for None, is absent. Otherwise raise `ConflictError`."""
        try:
            return dict(self._ask(url, "put", lambda: [data], size=len(data), mode=expected or "create")[0])
        except (ConflictError, FileNotFoundError):
            present, version = self.get(url)
            if present != data or version is None:  # Or else only the answer to an earlier attempt was lost.
                raise ConflictError(f"{url} has been changed by another job") from None
            return version

    def delete(self, url: str, paths: Sequence[str]) -> None:
        """Delete objects below a prefix. They need not exist."""
        prefix = _split(url)[1]
        keys = [f"{prefix}/{path}".lstrip("/") for path in paths]
        try:
            if keys:
                self._ask(url, "delete", keys=keys)
        except FileNotFoundError:  # Some stores stop at the first that is missing.
            for path in paths if len(paths) > 1 else ():
                self.delete(url, [path])

    def _ask(
        self, url: str, operation: str, chunks: Callable[[], Any] | None = None, into: Any = None, **arguments: Any
    ) -> tuple[Any, Any]:
        bucket, key = _split(url)
        _require_credentials(bucket)
        request = {"operation": operation, "bucket": bucket, "key": key, **arguments}
        patience = environment.number(environment.RETRY_SECONDS, 30) if self._patience is None else self._patience
        deadline = None
        pause = 0.25
        while True:
            try:
                return _ask_once(url, request, chunks() if chunks else None, into)
            except _PassingError as error:
                deadline = deadline or time.monotonic() + patience
                if time.monotonic() + pause > deadline:
                    raise OSError(str(error)) from None
            time.sleep(pause)
            pause = min(2 * pause, 8)


def _split(url: str) -> tuple[str, str]:
    scheme, _, bucket, key = (*url.split("/", 3), "")[:4]
    return f"{scheme}//{bucket}", key


def _require_credentials(bucket: str) -> None:
    """obstore would ask the machine's metadata service, although the standard variable forbids that."""
    is_forbidden = bucket.startswith("s3:") and environment.switch("AWS_EC2_METADATA_DISABLED")
    if is_forbidden and not any(environment.starting_with(*_SOURCES_OF_CREDENTIALS).values()):
        raise PermissionError(f"{bucket}: there are no credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")


def _ask_once(url: str, request: dict[str, Any], chunks: Any, into: Any) -> tuple[Any, Any]:
    helper = _idle_helper()
    try:
        answer, data = helper.ask(request, chunks, into)
    except BaseException as error:
        helper.close()
        if isinstance(error, BrokenPipeError):
            raise _PassingError(f"{url}: the process that makes the requests has ended") from None
        raise
    _idle.append(helper)
    if "error" in answer:
        raise _error(url, answer["error"], answer["text"], helper.settings)
    return answer["value"], data


def _error(url: str, kind: str, text: str, settings: dict[str, str]) -> OSError:
    """A server's answer may quote the request, so only its status and its code are passed on."""
    status = _first(r"status code: ([0-9]{3}[ A-Za-z]*)", text)
    code = _first(r"<Code>(\w+)</Code>", text)
    message = f"{url}: {f'{status} {code}'.strip() or _without_secrets(text, settings)}"
    if kind in ("AlreadyExistsError", "PreconditionError"):
        return ConflictError(message)
    if code in ("NoSuchBucket", "ContainerNotFound"):
        return OSError(f"{message}: the bucket does not exist")
    if code in ("NoSuchUpload", "RequestTimeout", "IncompleteBody"):
        return _PassingError(message)
    if kind == "FileNotFoundError":
        return FileNotFoundError(message)
    if status.startswith(("401", "403")):
        return OSError(f"{message}: the login was refused, or lacks the permission")
    is_lasting = status.startswith(("301", "400", "404", "405", "501"))
    is_request = bool(status) or "Error performing" in text or "HTTP error" in text
    return _PassingError(message) if is_request and not is_lasting else OSError(message)


def _first(pattern: str, text: str) -> str:
    found = re.search(pattern, text)
    return found[1] if found else ""


def _without_secrets(text: str, settings: dict[str, str]) -> str:
    line = re.sub(r"(?<=//)[^/\s]*@|\?\S*", "", text.partition("\n")[0])
    for name, value in settings.items():
        if _SECRET.search(name) and value:
            line = line.replace(value, "***")
    return line
