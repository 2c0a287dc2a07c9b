"""How a job's machines find each other."""

import socket
import time
from pathlib import Path
from typing import Any

from torch.distributed import HashStore  # type: ignore[attr-defined]
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
)
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from paceline.core import environment
from paceline.core.errors import ConfigurationError, PacelineError
from paceline.runtime.elastic.job import Job

_TIMEOUT = 900


class _Alone(StaticTCPRendezvous):
    """One machine has nobody to wait for."""

    def next_rendezvous(self) -> RendezvousInfo:
        return RendezvousInfo(HashStore(), 0, 1, RendezvousStoreInfo(self.master_addr, self.master_port))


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
    return get_rendezvous_handler(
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
