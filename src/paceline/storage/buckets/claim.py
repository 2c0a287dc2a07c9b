"""A job's claim on a place in a bucket: an object that it rewrites every few seconds, and deletes at its end.

A claim is dead if its process is known to be, or if it stays unchanged for longer than its holder would leave it.
"""

import json
import os
import socket
import threading
import time
import uuid
import weakref
from contextlib import suppress
from itertools import count
from typing import Any

from paceline.core import system
from paceline.core.errors import CheckpointError
from paceline.storage.base import JobClaim, taken
from paceline.storage.buckets.client import Client, ConflictError, Version

NAME = ".paceline.claim"
_RENEWAL_SECONDS = 3
_LEASE_SECONDS = 12
_SURELY_DEAD_SECONDS = 600
"""Beyond any difference between clocks."""


class _Lease:
    """The accelerators of one process share it."""

    def __init__(self, place: str) -> None:
        self.place = place
        self.holders = 0
        self._url = f"{place}/{NAME}"
        self._client = Client()
        self._owner = {"id": uuid.uuid4().hex, "host": socket.gethostname(), **_this_process()}
        self._renewals = count()
        self._lock = threading.RLock()
        self._ended = threading.Event()
        self._version = self._take()
        with suppress(RuntimeError):  # Python 3.12 starts no thread once the script has ended.
            threading.Thread(target=self._keep_renewing, name="paceline-claim", daemon=True).start()

    def renew(self, client: Client) -> None:
        with self._lock:
            if self._ended.is_set():
                return
            try:
                self._version = client.swap(self._url, self._text(), self._version)
            except ConflictError:
                data, version = client.get(self._url)
                if data is not None and _owner_in(data).get("id") != self._owner["id"]:
                    raise taken(self.place, _name_of(data)) from None
                self._version = client.swap(self._url, self._text(), version)

    def end(self) -> None:
        self._ended.set()
        client = Client(patience=0)
        with suppress(OSError), self._lock:
            if _owner_in(client.get(self._url)[0]).get("id") == self._owner["id"]:
                client.delete(self.place, [NAME])

    def _text(self) -> bytes:
        return json.dumps(self._owner | {"renewal": next(self._renewals), "time": time.time()}).encode()

    def _take(self) -> Version:
        first, version = self._client.get(self._url)
        deadline = time.monotonic() + _LEASE_SECONDS
        while first is not None and not _is_known_dead(_owner_in(first)) and time.monotonic() < deadline:
            time.sleep(0.25)
            data, version = self._client.get(self._url)
            if data is None:
                break
            if data != first and not _is_known_dead(_owner_in(data)):
                raise taken(self.place, _name_of(data))
        try:
            return self._client.swap(self._url, self._text(), version)
        except ConflictError:
            data, version = self._client.get(self._url)
            if data is not None and not _is_known_dead(_owner_in(data)):
                raise taken(self.place, _name_of(data)) from None
            return self._client.swap(self._url, self._text(), version)  # A dead job's last request has landed.

    def _keep_renewing(self) -> None:
        while not self._ended.wait(_RENEWAL_SECONDS):
            with suppress(OSError, CheckpointError):  # The next save finds out for itself.
                self.renew(Client(patience=0))


_leases: "weakref.WeakValueDictionary[str, _Lease]" = weakref.WeakValueDictionary()
system.after_fork(_leases.clear)


class BucketClaim(JobClaim):
    """Making one may wait for the lease of a job that has died on another machine."""

    def __init__(self, place: str) -> None:
        lease = _leases[place] = _leases.get(place) or _Lease(place)
        lease.holders += 1
        self._lease: _Lease | None = lease
        self._process = os.getpid()

    def confirm(self) -> None:
        if self._lease is not None:
            self._lease.renew(Client())

    def release(self) -> None:
        lease = self._lease
        self._lease = None
        if lease is not None and self._process == os.getpid():
            lease.holders -= 1
            if not lease.holders:
                del _leases[lease.place]
                lease.end()


def _this_process() -> dict[str, Any]:
    return dict(zip(("machine", "pid", "started"), system.identity(), strict=True))


def _owner_in(data: bytes | None) -> dict[str, Any]:
    try:
        return dict(json.loads(data or b"{}"))
    except (ValueError, TypeError):
        return {}


def _name_of(data: bytes) -> str:
    owner = _owner_in(data)
    return f"Another job (process {owner.get('pid')} on {owner.get('host')})"


def _is_known_dead(owner: dict[str, Any]) -> bool:
    if time.time() - owner.get("time", 0) > _SURELY_DEAD_SECONDS:
        return True
    is_own = owner.get("machine") == system.process_space() and owner["pid"] == os.getpid()
    return is_own or system.is_known_dead(owner.get("machine"), owner.get("pid", 0), owner.get("started", 0))
