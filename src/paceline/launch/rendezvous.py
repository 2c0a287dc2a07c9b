"""How a job's machines find each other.

| The job | They meet through |
|---|---|
| One machine | Nothing |
| A fixed number, no restarts | torch's `static` rendezvous on machine 0, which goes by `--machine_rank` |
| Restarts, or a range | torch's `c10d` rendezvous, on the first machine that can listen at the address |
| An endpoint that is a path | The same, in that file, so that any machine may die |

The last two can meet again with other members, who are then numbered anew.
"""

import json
import socket
import time
from pathlib import Path
from typing import Any

from torch.distributed import HashStore, PrefixStore  # type: ignore[attr-defined]
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
)
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from paceline.config import environment
from paceline.core.errors import ConfigurationError, PacelineError
from paceline.launch import network
from paceline.launch.job import Job

_TIMEOUT = 900
"""Seconds that the machines wait for each other."""


class _SingleMachine(StaticTCPRendezvous):
    """One machine has nobody to wait for."""

    def next_rendezvous(self) -> RendezvousInfo:
        return RendezvousInfo(HashStore(), 0, 1, RendezvousStoreInfo(self.master_addr, self.master_port))


class _OrderedRendezvous(RendezvousHandler):
    """Numbers the machines that are present by their `--machine_rank`, where torch would go by their addresses."""

    def __init__(self, inner: RendezvousHandler, order: tuple[int, bool], address: str | None) -> None:
        self._inner = inner
        self._order = order
        self._address = address

    def next_rendezvous(self) -> RendezvousInfo:
        met = self._inner.next_rendezvous()
        store = PrefixStore("paceline/order", met.store)
        store.set(str(met.rank), json.dumps(self._order))
        in_order = sorted(range(met.world_size), key=lambda machine: json.loads(store.get(str(machine))))
        rank = in_order.index(met.rank)
        return RendezvousInfo(met.store, rank, met.world_size, RendezvousStoreInfo.build(rank, store, self._address))

    def get_backend(self) -> str:
        return self._inner.get_backend()

    def is_closed(self) -> bool:
        return self._inner.is_closed()

    def set_closed(self) -> None:
        self._inner.set_closed()

    def num_nodes_waiting(self) -> int:
        return self._inner.num_nodes_waiting()

    def get_run_id(self) -> str:
        return self._inner.get_run_id()

    def shutdown(self) -> bool:
        return self._inner.shutdown()


def place(job: Job) -> str:
    """Where the machines meet: a host and port, or a file that all of them see."""
    if job.rdzv_endpoint:
        return job.rdzv_endpoint
    if not job.address:
        raise ConfigurationError("Several machines need --main_process_ip, the address of machine 0.")
    host = f"[{job.address}]" if ":" in job.address else job.address
    return f"{host}:{job.port or environment.DEFAULT_PORT}"


def silence(job: Job) -> int:
    """Seconds without a sign of life after which a machine counts as lost. More where that ends the job for good."""
    beats = int(job.rdzv_conf.get("keep_alive_max_attempt", 3 if job.is_elastic else 24))
    return int(job.rdzv_conf.get("keep_alive_interval", 5)) * beats


def handler(job: Job) -> RendezvousHandler:
    """torch's rendezvous for this job. This may wait for the machine that hosts it."""
    if job.most_machines == 1:
        address = job.address if job.address and network.can_listen(job.address, 0) else "127.0.0.1"
        return _SingleMachine(address, job.port or 0, 0, 1, job.rdzv_id, _TIMEOUT)
    endpoint = place(job)
    if "/" in endpoint:
        Path(endpoint).parent.mkdir(parents=True, exist_ok=True)
        return _elastic(job, "c10d", str(Path(endpoint).absolute()), job.local_address, store_type="file")
    if job.rdzv_backend not in ("static", "c10d"):
        return _elastic(job, job.rdzv_backend, endpoint, job.local_address)
    host, port = parse_rendezvous_endpoint(endpoint, environment.DEFAULT_PORT)
    if not endpoint.endswith(f":{port}"):
        endpoint = f"{endpoint}:{port}"
    if not job.is_elastic:
        return _from_torch(job, "static", endpoint, job.local_address, rank=job.machine_rank or 0)
    if "is_host" in job.rdzv_conf:
        return _elastic(job, "c10d", endpoint, job.local_address)
    # torch goes by the host's name, and so misses every address but that of the first network card.
    is_host = not job.machine_rank and network.can_listen(host, port)
    own_address = host if is_host else _wait_for_host(host, port, _timeout(job))
    return _elastic(job, "c10d", endpoint, job.local_address or own_address, is_host=is_host)


def _elastic(job: Job, backend: str, endpoint: str, own_address: str | None, **settings: Any) -> RendezvousHandler:
    # torch would keep the first attempt's store, with its stale keys, on a machine that may be gone.
    environment.update({"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})
    inner = _from_torch(job, backend, endpoint, own_address, **settings)
    order = job.machine_rank or 0, not settings.get("is_host")  # Among equal ranks, the host comes first.
    return _OrderedRendezvous(inner, order, own_address)


def _from_torch(job: Job, backend: str, endpoint: str, own_address: str | None, **settings: Any) -> RendezvousHandler:
    timeout = _timeout(job)
    settings = {"timeout": timeout, "join_timeout": timeout, "read_timeout": 30, **settings, **job.rdzv_conf}
    parameters = RendezvousParameters(
        backend, endpoint, job.rdzv_id, job.fewest_machines, job.most_machines, own_address, **settings
    )
    return get_rendezvous_handler(parameters)


def _timeout(job: Job) -> int:
    return int(job.rdzv_conf.get("timeout", _TIMEOUT))


def _wait_for_host(host: str, port: int, timeout: int) -> str:
    """Wait for the machine that hosts the rendezvous, and return this one's address on the way there."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            with socket.create_connection((host, port), 5) as connection:
                return str(connection.getsockname()[0])
        except OSError as error:
            if time.monotonic() > deadline:
                raise PacelineError(
                    f"No launcher has answered at {host}:{port} for {timeout} s ({error}). Start one on that machine."
                ) from None
            time.sleep(0.2)
