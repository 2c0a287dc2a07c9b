"""The environment variables that tell a rank its place in the job. They are the ones that torchrun sets."""

import os
import time
from functools import cache

from torch.distributed.elastic.agent.server.api import WorkerGroup

from paceline.config import environment
from paceline.launch import network
from paceline.launch.job import Job


@cache
def _first_launch(launcher: int) -> int:
    """The time of a launcher's first attempt, by which a restarted job tells its checkpoints from older ones."""
    return time.time_ns()


def by_local_rank(job: Job, group: WorkerGroup, address: str, port: int, attempt: int) -> dict[int, dict[str, str]]:
    """The variables of each rank on this machine. `address` and `port` are those of the ranks' store."""
    if job.starts_ranks:
        return {
            0: {"TORCHELASTIC_RESTART_COUNT": str(attempt), environment.LAUNCHED_AT: str(_first_launch(os.getpid()))}
        }
    shared = {
        "LOCAL_WORLD_SIZE": job.processes,
        "GROUP_RANK": group.group_rank,
        "GROUP_WORLD_SIZE": group.group_world_size,
        "ROLE_NAME": job.role,
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "TORCHELASTIC_RESTART_COUNT": attempt,
        "TORCHELASTIC_MAX_RESTARTS": job.max_restarts,
        "TORCHELASTIC_RUN_ID": job.rdzv_id,
        environment.LAUNCHED_AT: _first_launch(os.getpid()),
        "TORCHELASTIC_USE_AGENT_STORE": True,
        **_defaults(job, group, address),
    }
    variables = {}
    for worker in group.workers:
        own = {
            "RANK": worker.global_rank,
            "WORLD_SIZE": worker.world_size,
            "LOCAL_RANK": worker.local_rank,
            "ROLE_RANK": worker.role_rank,
            "ROLE_WORLD_SIZE": worker.role_world_size,
        }
        variables[worker.local_rank] = {name: str(value) for name, value in (shared | own).items()}
    return variables


def without_place(variables: dict[str, str]) -> dict[str, str]:
    """Those of a rank's variables that hold for every rank and attempt, and that torch may read as it is imported."""
    return {
        name: variables[name] for name in ("OMP_NUM_THREADS", "TORCH_NCCL_ASYNC_ERROR_HANDLING") if name in variables
    }


def _defaults(job: Job, group: WorkerGroup, address: str) -> dict[str, str]:
    """The variables that the launcher sets only if the user has not."""
    defaults = {}
    if not environment.text("TORCH_NCCL_ASYNC_ERROR_HANDLING"):
        defaults["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
    if job.processes > 1 and "OMP_NUM_THREADS" not in job.variables and not environment.text("OMP_NUM_THREADS"):
        defaults["OMP_NUM_THREADS"] = "1"
    if group.group_world_size != 1 and (card := network.card_for_gloo(address)):
        defaults["GLOO_SOCKET_IFNAME"] = card
    return defaults
