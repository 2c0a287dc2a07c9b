"""A process's place in its job, from the variables of srun and mpirun."""

import os

import pytest
import ranks
from launches import free_port

from paceline import ConfigurationError, PartialState, gather_object
from paceline.config import environment

STARTERS = {
    "srun": ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID", {"SLURM_STEP_NODELIST": "127.0.0.[1,5-7],big"}),
    "container": ("SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID", {"MASTER_ADDR": "127.0.0.1"}),
    "Open MPI": (*(f"OMPI_COMM_WORLD_{key}" for key in ("SIZE", "RANK", "LOCAL_RANK")), {"MASTER_ADDR": "127.0.0.1"}),
    "MPICH": ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", {"MPI_LOCALNRANKS": "3"}),
    "MVAPICH": (*(f"MV2_COMM_WORLD_{key}" for key in ("SIZE", "RANK", "LOCAL_RANK")), {"MASTER_ADDR": "127.0.0.1"}),
}


@pytest.mark.parametrize("starter", STARTERS)
def test_ranks_take_their_place_from_the_scheduler(starter):
    def work(port):
        own = int(os.environ["RANK"])
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "TORCHELASTIC_USE_AGENT_STORE"):
            del os.environ[name]
        size, rank, local, others = STARTERS[starter]
        os.environ.update({size: "3", rank: str(own), local: str(own % 2), "MASTER_PORT": str(port), **others})
        state = PartialState()
        return gather_object([(state.process_index, state.local_process_index, os.environ["RANK"])])

    assert ranks.run(3, work, free_port()) == [[(0, 0, "0"), (1, 1, "1"), (2, 0, "2")]] * 3


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ("SLURM_NTASKS=4 SLURM_PROCID=0", (0, 1, 0)),
        ("SLURM_NTASKS=4 SLURM_PROCID=0 ENVIRONMENT=BATCH MASTER_ADDR=a", (0, 1, 0)),
        ("SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 MASTER_ADDR=a", (0, 1, 0)),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 WORLD_SIZE=1", (0, 1, 0)),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1 WORLD_SIZE=4", (3, 4, 1)),
        ("SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 SLURM_LOCALID=0 RANK=5 WORLD_SIZE=8 LOCAL_RANK=1", (5, 8, 1)),
        ("SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 PMI_SIZE=8 PMI_RANK=6 MPI_LOCALRANKID=2", (6, 8, 2)),
    ],
)
def test_which_variables_count(monkeypatch, variables, place):
    for name, value in (pair.split("=") for pair in variables.split()):
        monkeypatch.setenv(name, value)
    assert environment.placement() == environment.Placement(*place)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("gpu[07-09,12],b1", "gpu07"), ("a1,b[2-3]", "a1"), ("r[1,3]n[04-05]-ib", "r1n04-ib")],
)
def test_first_host_of_a_slurm_list(nodes, first):
    assert environment.first_host(nodes) == first


def test_mpi_ranks_on_several_machines_need_an_address(monkeypatch):
    for name, value in {"SIZE": "4", "RANK": "2", "LOCAL_RANK": "0", "LOCAL_SIZE": "2"}.items():
        monkeypatch.setenv(f"OMPI_COMM_WORLD_{name}", value)
    with pytest.raises(ConfigurationError, match="process 2 of 4, but MASTER_ADDR is not set"):
        PartialState()
