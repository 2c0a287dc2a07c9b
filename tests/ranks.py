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
    job = cloudpickle.dumps((function, args))
    with _started(_run_once, [job] * size, per_machine, env) as (processes, pipes):
        results = _results(processes, pipes, may_die, seconds)
        if may_die != "all" or not any(isinstance(result, Died) for result in results):
            for process in processes:
                process.join(30)
        return results


class Reused(contextlib.AbstractContextManager):
    """Like `run`, on processes that stay for the next call, so that small tests share imports and torch's caches.

    Each call gets new random states, and the first call's environment. It must not patch anything, or end a process.
    After a call that has failed, the next one gets new processes.
    """

    def __init__(self):
        self._jobs = {}

    def run(self, size, function, *args, seconds=240):
        if size not in self._jobs:
            self._jobs[size] = self._start(size)
        _, senders, processes, pipes = self._jobs[size]
        try:
            job = cloudpickle.dumps((function, args))
            for sender in senders:
                sender.send_bytes(job)
            return _results(processes, pipes, False, seconds)
        except BaseException:
            self._end(size)
            raise

    def __exit__(self, *error):
        for size in list(self._jobs):
            self._end(size)

    def _start(self, size):
        receivers, senders = zip(*(_CONTEXT.Pipe(duplex=False) for _ in range(size)), strict=True)
        stack = contextlib.ExitStack()
        processes, pipes = stack.enter_context(_started(_run_each, receivers))
        for receiver in receivers:
            receiver.close()
        return stack, senders, processes, pipes

    def _end(self, size):
        stack, *_ = self._jobs.pop(size)
        stack.close()


def on_gpus(function, *args, size=3, **env):
    """NCCL refuses two ranks of a machine on one GPU. Where GPUs are few, ranks pose as machines that share them."""
    return run(size, function, *args, per_machine=torch.cuda.device_count(), env=NCCL | env)


def paceline(*arguments, **options):
    """The real command."""
    command = [sys.executable, "-m", "paceline", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


@contextlib.contextmanager
def _started(target, jobs, per_machine=None, env=None):
    """One process for each of `jobs`, with the pipes of their results. They are killed after the block."""
    size = len(jobs)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    processes = []
    pipes = []
    try:
        for rank, job in enumerate(jobs):
            place = {
                "RANK": rank,
                "WORLD_SIZE": size,
                "LOCAL_RANK": rank % (per_machine or size),
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": store.port,
                "NCCL_HOSTID": f"machine-{rank // (per_machine or size)}",
                "TORCHELASTIC_USE_AGENT_STORE": True,
            }
            reader, writer = _CONTEXT.Pipe(duplex=False)
            process = _CONTEXT.Process(target=target, args=(job, {**os.environ, **place, **(env or {})}, writer))
            process.start()
            writer.close()
            processes.append(process)
            pipes.append(reader)
        yield processes, pipes
    finally:
        for process in processes:
            process.kill()
            process.join()


def _results(processes, pipes, may_die, seconds):
    size = len(processes)
    results = {}
    deadline = time.monotonic() + seconds
    while missing := [rank for rank in range(size) if rank not in results]:
        events = [event for rank in missing for event in (pipes[rank], processes[rank].sentinel)]
        assert multiprocessing.connection.wait(events, deadline - time.monotonic()), "the ranks hang"
        for rank in missing:
            alive = processes[rank].is_alive()
            message = _receive(pipes[rank])
            if message is not None:
                failure, results[rank] = message
                assert failure is None, f"rank {rank} failed:\n{failure}"
            elif not alive:
                assert may_die, f"rank {rank} died with {processes[rank].exitcode}"
                results[rank] = Died(processes[rank].exitcode)
                if may_die == "all":  # As a launcher would.
                    return [results.get(other, Died(-9)) for other in range(size)]
    return [results[rank] for rank in range(size)]


def _receive(pipe):
    try:
        return pickle.loads(pipe.recv_bytes()) if pipe.poll() else None
    except EOFError:
        return None


def _run_each(jobs, variables, pipe):
    with contextlib.suppress(EOFError):
        while True:
            with warnings.catch_warnings():
                _run_once(jobs.recv_bytes(), variables, pipe)
            torch.use_deterministic_algorithms(False)


def _run_once(job, variables, pipe):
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
