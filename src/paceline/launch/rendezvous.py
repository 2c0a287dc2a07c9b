"""How a job's machines find each other."""

import ipaddress
import json
import socket
import time
from pathlib import Path
from typing import Any

import psutil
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
from paceline.launch.job import Job

_TIMEOUT = 900


class _Alone(StaticTCPRendezvous):
    """One machine has nobody to wait for."""

    def next_rendezvous(self) -> RendezvousInfo:
        return RendezvousInfo(HashStore(), 0, 1, RendezvousStoreInfo(self.master_addr, self.master_port))


class _Ordered(RendezvousHandler):
    """Numbers the machines that are present by their `--machine_rank`, where torch would go by their addresses."""

    def __init__(self, inner: RendezvousHandler, order: tuple[int, bool], address: str | None) -> None:
        self._inner, self._order, self._address = inner, order, address

    def next_rendezvous(self) -> RendezvousInfo:
        met = self._inner.next_rendezvous()
        store = PrefixStore("paceline/order", met.store)
        store.set(str(met.rank), json.dumps(self._order))
        rank = sorted(range(met.world_size), key=lambda it: json.loads(store.get(str(it)))).index(met.rank)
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
    if job.most_machines == 1:
        address = job.address if job.address and _can_listen(job.address, 0) else "127.0.0.1"
        return _Alone(address, job.port or 0, 0, 1, job.rdzv_id, _TIMEOUT)
    endpoint, local = place(job), job.local_address
    timeout = int(job.rdzv_conf.get("timeout", _TIMEOUT))
    backend = "c10d" if job.is_elastic and job.rdzv_backend == "static" else job.rdzv_backend
    settings: dict[str, Any] = {"timeout": timeout, "join_timeout": timeout, "read_timeout": 30}
    if "/" in endpoint:
        backend, endpoint, settings["store_type"] = "c10d", str(Path(endpoint).absolute()), "file"
        Path(endpoint).parent.mkdir(parents=True, exist_ok=True)
    elif backend in ("static", "c10d"):
        host, port = parse_rendezvous_endpoint(endpoint, environment.DEFAULT_PORT)
        endpoint = endpoint if endpoint.endswith(f":{port}") else f"{endpoint}:{port}"
        if backend == "static":
            settings["rank"] = job.machine_rank or 0
        elif "is_host" not in job.rdzv_conf:
            # torch goes by the host's name, and so misses every address but that of the first network card.
            settings["is_host"] = not job.machine_rank and _can_listen(host, port)
            own = host if settings["is_host"] else _reach(host, port, timeout)
            local = local or own
    if backend != "static":
        # torch would keep the first attempt's store, with its stale keys, on a machine that may be gone.
        environment.update({"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})
    found = get_rendezvous_handler(
        RendezvousParameters(
            backend,
            endpoint,
            job.rdzv_id,
            job.fewest_machines,
            job.most_machines,
            local,
            **settings | {**job.rdzv_conf},
        )
    )
    if backend == "static":
        return found
    return _Ordered(found, (job.machine_rank or 0, not settings.get("is_host")), local)


def card_towards(address: str) -> str | None:
    """The network card that leads to `address`, if gloo would choose one that no other machine can reach.

    gloo goes by this machine's name, which many systems map to the loopback device.
    """
    try:
        named = socket.gethostbyname(socket.gethostname())
    except OSError:
        named = "127.0.0.1"  # gloo falls back on this.
    if not ipaddress.ip_address(named).is_loopback and _can_listen(named, 0):
        return None
    try:
        family, *_, target = socket.getaddrinfo(address, environment.DEFAULT_PORT, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # This looks up the route, and sends nothing.
            own = probe.getsockname()[0]
    except OSError:  # Then gloo's choice stands, and it reports what it cannot reach.
        return None
    return next((card for card, entries in psutil.net_if_addrs().items() for it in entries if it.address == own), None)


def _can_listen(host: str, port: int) -> bool:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except OSError:
        return False
    return True


def _reach(host: str, port: int, timeout: int) -> str:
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
