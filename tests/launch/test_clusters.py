"""SLURM, SageMaker, mpirun and torchrun, and the network card on which gloo talks."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import old_torch
import psutil
import pytest
import ranks
import torch
import torch.distributed as dist
from launches import PREEMPTIBLE, Command, free_port, run, script

from paceline import Accelerator, ConfigurationError, PartialState, gather_object
from paceline.config import environment
from paceline.distributed import process
from paceline.launch import mpirun, network

PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE")
STEP = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_STEP_NUM_NODES": "1"}


@pytest.mark.parametrize(
    ("task", "size"), [(["sh"], 1), (["sh", "-i"], 1), (["sh", "-c", "read line"], 4), (["sh", "/dev/stdin"], 4)]
)
def test_shell_of_srun_pty_is_one_process_and_a_step_from_it_is_a_job(task, size):
    with subprocess.Popen(task, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as running:
        variables = STEP | {"SLURM_PTY_PORT": "4000", "SLURM_TASK_PID": str(running.pid)}
        with mock.patch.dict(os.environ, variables):
            assert environment.placement().size == size


@pytest.mark.parametrize(
    ("variables", "devices", "joins"),
    [
        ({"SLURM_TRES_BIND": "gres/gpu:per_task:1"}, 1, True),
        ({"CUDA_VISIBLE_DEVICES": "3"}, 1, True),
        ({"SLURM_TRES_PER_TASK": "gres/gpu=2"}, 2, True),
        ({}, 2, False),
        ({"CUDA_VISIBLE_DEVICES": "3", environment.LAUNCHED_AT: "1"}, 1, False),
    ],
)
def test_task_that_sees_only_its_own_gpus_joins(variables, devices, joins):
    variables = STEP | {"SLURM_PROCID": "3", "SLURM_LOCALID": "3", "ACCELERATE_USE_CPU": "0"} | variables
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("torch.accelerator.current_accelerator", return_value=torch.device("cuda")),
        mock.patch("torch.accelerator.device_count", return_value=devices),
        mock.patch("torch.accelerator.set_device_index"),
        mock.patch("torch.distributed.init_process_group", side_effect=InterruptedError),
        pytest.raises(InterruptedError if joins else ConfigurationError),
    ):
        process.Runtime().host_group()


def test_script_takes_its_place_from_sagemaker():
    def work(port):
        hosts = ["127.0.0.2", "127.0.0.1", "127.0.0.3"]
        own = hosts[int(os.environ["RANK"])]
        for name in PLACE:
            del os.environ[name]
        os.environ.update(SM_HOSTS=str(hosts).replace("'", '"'), SM_CURRENT_HOST=own, ACCELERATE_USE_SAGEMAKER="true")
        os.environ.update(SM_MASTER_ADDR="127.0.0.1", SM_MASTER_PORT=str(port))
        return gather_object([(own, Accelerator().local_process_index)])

    assert ranks.run(3, work, free_port())[0] == [("127.0.0.1", 0), ("127.0.0.2", 0), ("127.0.0.3", 0)]


def test_launchers_take_their_machines_from_sagemaker(tmp_path):
    job = script(
        tmp_path, "import paceline\nprint(paceline.gather_object([paceline.PartialState().local_process_index]))"
    )
    common = {"SM_HOSTS": '["127.0.0.1","127.0.0.2"]', "SM_MASTER_PORT": free_port()}
    arguments = "launch", "--num_processes=4", job
    with (
        Command(*arguments, env=common | {"SM_CURRENT_HOST": "127.0.0.1"}, forking=True) as first,
        Command(*arguments, env=common | {"SM_CURRENT_HOST": "127.0.0.2"}, forking=True) as second,
    ):
        assert (first.wait(), second.wait()) == (0, 0), first.stderr + second.stderr
    assert first.stdout.count("[0, 1, 0, 1]") == second.stdout.count("[0, 1, 0, 1]") == 2


@pytest.mark.parametrize("hosts", ["algo-1,algo-2", '["algo-2", "algo-3"]', '"algo-1"'])
def test_sagemakers_hosts_that_make_no_sense_are_refused(hosts):
    with (
        mock.patch.dict(os.environ, SM_HOSTS=hosts, SM_CURRENT_HOST="algo-1"),
        pytest.raises(ConfigurationError, match="must be a JSON list that holds the second"),
    ):
        PartialState()


@pytest.fixture
def open_mpi():
    """The variables with which a launch finds a real one."""
    path = os.pathsep.join([f"{sys.prefix}/mpi/bin", os.environ["PATH"]])
    if shutil.which("mpirun", path=path) is None:
        pytest.skip("needs Open MPI")
    return {"PATH": path, "OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}


def test_mpirun_starts_the_ranks_of_a_hostfile(tmp_path, open_mpi):
    (tmp_path / "hosts").write_bytes(b"\xef\xbb\xbf# mine\r\nlocalhost slots=1\r\n")
    (tmp_path / "config").write_text(
        "distributed_type: MULTI_CPU\nnum_processes: 3\nmixed_precision: bf16\nmpirun_config:\n  mpirun_ccl: '1'\n"
        "  mpirun_hostfile: hosts\n"
    )
    text = "import os, sys, paceline\naccelerator = paceline.Accelerator()\n"
    text += "ranks = paceline.gather_object([os.environ['OMPI_COMM_WORLD_RANK']])\n"
    text += "accelerator.print(ranks, accelerator.mixed_precision, sys.argv[1:])"
    done = run("launch", "--config_file=config", script(tmp_path, text), "a b; $c", cwd=tmp_path, env=open_mpi)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "['0', '1', '2'] bf16 ['a b; $c']"), done.stderr


def test_ranks_under_mpirun_save_when_the_launcher_is_told_to_end(tmp_path, open_mpi):
    (tmp_path / "hosts").write_text("localhost\n")
    arguments = "launch", "--mpirun_hostfile", tmp_path / "hosts", "--num_processes=2", script(tmp_path, PREEMPTIBLE)
    with Command(*arguments, tmp_path, env=open_mpi) as command:
        command.until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
        command.send_signal(signal.SIGTERM)
        assert command.wait() == 75, command.stderr
    assert (tmp_path / "checkpoints" / "checkpoint_0" / "paceline.json").exists()


@pytest.mark.parametrize(
    ("text", "message"), [(None, "does not exist"), (b"# none\n", "no host"), (b"\xff\xfe", "UTF-8")]
)
def test_hostfile_that_cannot_be_used_is_refused(tmp_path, text, message):
    if text is not None:
        (tmp_path / "hosts").write_bytes(text)
    with pytest.raises(ConfigurationError, match=message):
        mpirun.Hostfile.read(str(tmp_path / "hosts"))


@old_torch.skips("a store cannot list its keys")
def test_ranks_whose_agents_count_restarts_differently_save_together_in_a_used_store(tmp_path):
    def work():
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        rank = int(os.environ["RANK"])
        os.environ.update(TORCHELASTIC_RUN_ID="run", TORCHELASTIC_MAX_RESTARTS="3")
        tokens = []
        for attempt in range(2):
            os.environ["TORCHELASTIC_RESTART_COUNT"] = str(attempt * rank)
            dist.init_process_group("gloo", store=dist.PrefixStore("kept", store), rank=rank, world_size=3)
            accelerator = Accelerator()
            accelerator.save_state(tmp_path / str(attempt))
            tokens.append(accelerator._runtime.token("job"))
            dist.barrier()
            dist.destroy_process_group()
            for key in store.list_keys() if rank == 0 else ():  # gloo's own would be stale.
                if key.startswith("kept/") and "paceline" not in key:
                    store.delete_key(key)
            store.set(f"{attempt}/{rank}", "")
            store.wait([f"{attempt}/{other}" for other in range(3)])
        return tokens

    tokens = ranks.run(3, work)
    assert tokens[0] == tokens[1] == tokens[2] and len(set(tokens[0])) == 2


def test_side_group_takes_the_timeout_that_the_script_gave_its_own():
    def work():
        dist.Backend.register_backend("devices_only", lambda *given: dist.ProcessGroupGloo(*given), devices=["cpu"])
        dist.init_process_group("devices_only", timeout=timedelta(hours=3))
        runtime = process.Runtime().start()
        return runtime.host_group() is not dist.group.WORLD, runtime.timeout

    assert ranks.run(2, work) == [(True, 3 * 3600)] * 2


CARDS = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth0": "10.0.0.5", "ib0": "10.1.0.5", "ib1": "10.2.0.5"}


@pytest.mark.parametrize(
    ("variables", "own_name", "route", "card"),
    [
        ({"GLOO_SOCKET_IFNAME": "ib0"}, "127.0.1.1", "10.0.0.5", None),
        ({}, "10.0.0.5", "10.0.0.5", None),
        ({}, "127.0.1.1", "10.1.0.5", "ib0"),
        ({"NCCL_SOCKET_IFNAME": "ib"}, "10.0.0.5", "10.0.0.5", "ib0"),
        ({"NCCL_SOCKET_IFNAME": "ib"}, "10.0.0.5", "10.2.0.5", "ib1"),
        ({"NCCL_SOCKET_IFNAME": "=ib,eth0"}, "127.0.1.1", "10.1.0.5", "eth0"),
        ({"NCCL_SOCKET_IFNAME": "^lo,docker"}, "127.0.1.1", "172.17.0.1", "eth0"),
        ({"NCCL_SOCKET_IFNAME": "absent"}, "127.0.1.1", "10.0.0.5", "eth0"),
        ({"SM_NETWORK_INTERFACE_NAME": "eth0"}, "127.0.1.1", "10.1.0.5", "eth0"),
        ({}, "127.0.1.1", "127.0.0.1", "eth0"),
    ],
)
def test_gloo_gets_a_card_that_other_machines_reach(variables, own_name, route, card):
    """The last is the main rank's machine, on which `node0` leads to loopback too."""
    entries = {name: [SimpleNamespace(family=socket.AF_INET, address=address)] for name, address in CARDS.items()}
    probe = mock.MagicMock(**{"__enter__.return_value.getsockname.return_value": (route, 0)})
    with (
        mock.patch.dict(os.environ, {"GLOO_SOCKET_IFNAME": ""} | variables),
        mock.patch.object(psutil, "net_if_addrs", return_value=entries),
        mock.patch.object(network, "can_listen", return_value=True),
        mock.patch.object(network.Path, "read_text", return_value="Iface Destination\neth0 00000000\n"),
        mock.patch.multiple(socket, gethostbyname=lambda _: own_name, getaddrinfo=lambda *_, **__: [(2, None)]),
        mock.patch.object(socket, "socket", return_value=probe),
    ):
        assert network.card_for_gloo("node0") == card


def test_large_job_trains_and_saves_over_connections_made_on_demand(tmp_path):
    def work():
        import loops

        process._MOST_CONNECTED_AT_ONCE = 2
        job = loops.Job(project_dir=tmp_path)
        return job.fit(1, job.accelerator.checkpoint)[0], os.environ.get("TORCH_GLOO_LAZY_INIT")

    def oracle():
        import loops

        return loops.Job().fit(1)[0], None

    assert ranks.run(3, work) == ranks.run(3, oracle)


def test_restart_under_torchrun_does_not_meet_the_addresses_of_the_dead(tmp_path):
    text = (
        "import os, time, paceline\n"
        "is_first, rank = os.environ['TORCHELASTIC_RESTART_COUNT'] == '0', int(os.environ['RANK'])\n"
        "time.sleep(0 if is_first else rank)\n"
        "state = paceline.PartialState(cpu=True)\n"
        "state.wait_for_everyone()\n"
        "if is_first:\n"
        "    os._exit(1)\n"
        "state.print(paceline.gather_object([rank]))"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "--max-restarts=1", script(tmp_path, text)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (done.returncode, old_torch.own_output(done.stdout)) == (0, "[0, 1]\n"), done.stderr
