"""Real gloo ranks in milliseconds: they are forked from a server that has already imported torch."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import random
import subprocess
import sys
import time
import traceback
import warnings

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

from paceline import PacelineWarning, PartialState

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["preloaded"])
# The server is not given this process's path.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), os.path.dirname(__file__)]))

NCCL = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}


class Died(int):
    """The exit code of a rank that returned nothing."""


def run(size, function, *args, may_die=False, per_machine=None, env=None, seconds=240):
    """`function(*args)` on each of `size` new processes, which start from different random states."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    job = cloudpickle.dumps((function, args))
    processes, pipes = [], []
    for rank in range(size):
        place = {
            "RANK": rank,
            "WORLD_SIZE": size,
            "LOCAL_RANK": rank % (per_machine or size),
            "MASTER_PORT": store.port,
            "NCCL_HOSTID": f"machine-{rank // (per_machine or size)}",
        }
        variables = {
            **os.environ,
            **place,
            "MASTER_ADDR": "127.0.0.1",
            "TORCHELASTIC_USE_AGENT_STORE": True,
            **(env or {}),
        }
        reader, writer = _CONTEXT.Pipe(duplex=False)
        processes.append(_CONTEXT.Process(target=_rank, args=(job, variables, writer)))
        processes[-1].start()
        writer.close()
        pipes.append(reader)
    results, deadline = {}, time.monotonic() + seconds
    try:
        while len(results) < size:
            waiting = [
                it for rank in range(size) if rank not in results for it in (pipes[rank], processes[rank].sentinel)
            ]
            assert multiprocessing.connection.wait(waiting, deadline - time.monotonic()), "the ranks hang"
            for rank in set(range(size)) - set(results):
                alive = processes[rank].is_alive()
                message = _receive(pipes[rank])
                if message is not None:
                    failure, results[rank] = message
                    assert failure is None, f"rank {rank} failed:\n{failure}"
                elif not alive:
                    assert may_die, f"rank {rank} died with {processes[rank].exitcode}"
                    results[rank] = Died(processes[rank].exitcode)
                    if may_die == "all":  # As a launcher would.
                        return [results.get(it, Died(-9)) for it in range(size)]
        for process in processes:
            process.join(30)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [results[rank] for rank in range(size)]


def on_gpus(function, *args, size=3, **env):
    """NCCL refuses two ranks of a machine on one GPU. Where GPUs are few, ranks pose as machines that share them."""
    return run(size, function, *args, per_machine=torch.cuda.device_count(), env=NCCL | env)


def paceline(*arguments, **options):
    """The real command."""
    command = [sys.executable, "-m", "paceline", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


def _receive(pipe):
    try:
        return pickle.loads(pipe.recv_bytes()) if pipe.poll() else None
    except EOFError:
        return None


def _rank(job, variables, pipe):
    os.environ.clear()
    os.environ.update({name: str(value) for name, value in variables.items()})
    multiprocessing.set_start_method("fork", force=True)
    warnings.simplefilter("error", PacelineWarning)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.seed()
    np.random.seed()
    random.seed()
    try:
        function, args = pickle.loads(job)
        result = function(*args)
        if dist.is_initialized() and torch.cuda.is_initialized():
            # A rank could leave NCCL's barrier, and exit, while another still reads from it.
            torch.cuda.synchronize()
            PartialState().wait_for_everyone()
        elif dist.is_initialized():
            with contextlib.suppress(RuntimeError):  # A rank that has died is reported as such.
                dist.barrier()
        message = cloudpickle.dumps((None, result))
    except SystemExit:
        raise
    except BaseException:
        message = pickle.dumps((traceback.format_exc(), None))
    pipe.send_bytes(message)
