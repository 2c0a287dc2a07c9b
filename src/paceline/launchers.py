"""Starting a job from a function, as in a notebook or a test."""

import functools
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from paceline.config import choices, environment
from paceline.core import checks
from paceline.core.errors import ConfigurationError, PacelineError
from paceline.launch.job import Job

_USED_A_GPU = (
    "This process has used a GPU, so processes forked from it cannot. Restart the notebook, and leave everything that "
    "touches a GPU, the Accelerator and torch.cuda.is_available() included, to the function that is launched."
)


def notebook_launcher(
    function: Callable[..., object],
    args: Sequence[Any] = (),
    num_processes: int | None = None,
    mixed_precision: str = "no",
    use_port: str | int = "29500",
    master_addr: str = "127.0.0.1",
    node_rank: int = 0,
    num_nodes: int = 1,
    rdzv_backend: str = "static",
    rdzv_endpoint: str = "",
    rdzv_conf: Mapping[str, Any] | None = None,
    rdzv_id: str = "none",
    max_restarts: int = 0,
    monitor_interval: float = 0.1,
    log_line_prefix_template: str | None = None,
) -> None:
    """Run a function as a job of forked processes, and wait for its end.

    Call this once on each machine, from a process that is in no job and has not used a GPU. Every rank then calls
    `function`, which should make the `Accelerator`. A job of one process without restarts runs in the calling
    process, which may have used a GPU, and its exceptions arrive as they are.

    Args:
        function: What the ranks call. It may be a closure. Its result is dropped.
        args: Its arguments, as a tuple or list.
        num_processes: How many processes to start on this machine. By default one for each GPU, or 1.
        mixed_precision: `"no"`, `"fp16"`, `"bf16"` or `"fp8"`, for each `Accelerator` in `function` that has none.
        use_port: The port on machine 0 at which the job meets. On a single machine the default means any free port.
        master_addr: The address of machine 0.
        node_rank: This machine's number, from 0.
        num_nodes: How many machines the job has.
        rdzv_backend: How several machines meet, as for torchrun: `"static"`, `"c10d"`, `"etcd"` or `"etcd-v2"`. With
            restarts, `"static"` becomes `"c10d"`.
        rdzv_endpoint: Where they meet, if not at `master_addr`: `HOST:PORT`, or the path of a file that all see.
        rdzv_conf: torch's rendezvous settings, such as `{"timeout": 60}`.
        rdzv_id: A name that tells apart the jobs that meet in one place.
        max_restarts: How often all ranks are started again after a failure.
        monitor_interval: Seconds between two looks at the ranks.
        log_line_prefix_template: Text to put before each line that a rank prints. `${rank}`, `${local_rank}` and
            `${role_name}` in it are filled in.

    Raises:
        ConfigurationError: An argument is not valid, or this process has used a GPU or already belongs to a job.
        PacelineError: A rank failed, or the machines did not meet. The message has the traceback of the rank that
            failed first.
    """
    work = _bound(function, args)
    precision = checks.choice("mixed_precision", mixed_precision, choices.PRECISIONS)
    machines = checks.integer("num_nodes", num_nodes, 1)
    if num_processes is None:
        # Unlike is_available(), counting does not start CUDA, which forked processes could then not use.
        num_processes = 1 if environment.switch(environment.USE_CPU) else torch.accelerator.device_count() or 1
    port = checks.integer("use_port", int(use_port) if str(use_port).isdecimal() else use_port, 0, 65535)
    job = Job(
        work,
        processes=checks.integer("num_processes", num_processes, 1),
        variables={environment.MIXED_PRECISION: precision},
        fewest_machines=machines,
        most_machines=machines,
        machine_rank=checks.integer("node_rank", node_rank, 0, machines - 1),
        address=master_addr,
        # Two notebooks on one machine must not meet at the default port.
        port=None if machines == 1 and port == environment.DEFAULT_PORT else port,
        rdzv_backend=checks.choice("rdzv_backend", rdzv_backend, choices.RENDEZVOUS_BACKENDS),
        rdzv_endpoint=rdzv_endpoint,
        rdzv_id=rdzv_id,
        rdzv_conf={key: str(value) for key, value in (rdzv_conf or {}).items()},
        max_restarts=checks.integer("max_restarts", max_restarts, 0),
        monitor_interval=monitor_interval,
        tee="3" if log_line_prefix_template else "0",
        line_prefix=log_line_prefix_template,
    )
    if job.processes * machines == 1 and not max_restarts:
        with environment.changed(job.variables):
            work()
    elif torch.cuda.is_initialized() or torch.xpu.is_initialized():
        raise ConfigurationError(_USED_A_GPU)
    else:
        _launch(job)


def debug_launcher(function: Callable[..., object], args: Sequence[Any] = (), num_processes: int = 2) -> None:
    """Run a function as a job of forked CPU processes on this machine, as for a test, and wait for its end.

    Call this once, from a process that is in no job. Every rank then calls `function`.

    Args:
        function: What the ranks call. It may be a closure. Its result is dropped.
        args: Its arguments, as a tuple or list.
        num_processes: How many processes to start.

    Raises:
        ConfigurationError: An argument is not valid, or this process already belongs to a job.
        PacelineError: A rank failed. The message has the traceback of the rank that failed first.
    """
    variables = {environment.USE_CPU: "true", environment.MIXED_PRECISION: "no"}
    _launch(Job(_bound(function, args), checks.integer("num_processes", num_processes, 1), variables))


def _bound(function: Callable[..., object], args: Sequence[Any]) -> Callable[[], object]:
    if not callable(function):
        raise ConfigurationError(
            f"function is of type {type(function).__name__}. Pass the function, without calling it."
        )
    if not isinstance(args, tuple | list):
        raise ConfigurationError(f"args is of type {type(args).__name__}. Pass a tuple, such as args=(value,).")
    return functools.partial(function, *args)


def _launch(job: Job) -> None:
    from paceline.launch import agent

    if dist.is_initialized():
        raise ConfigurationError(
            "This process already belongs to a job, and cannot launch another. Run the script with plain `python`, "
            "and create the Accelerator in the function that is launched."
        )
    verdict, received = agent.run(job, lambda traceback, sentence: print(f"Paceline: {sentence}", file=sys.stderr))
    if received is not None:
        signal.raise_signal(received)  # It was meant for the caller too.
    if verdict is None:
        raise PacelineError("A signal ended the job before its processes had started.")
    if verdict.code:
        traceback, sentence = verdict.summary()
        if "Cannot re-initialize CUDA" in traceback:  # After a mere query, nothing shows that before the fork.
            raise ConfigurationError(f"{_USED_A_GPU}\n\n{traceback}".rstrip())
        raise PacelineError(f"The job failed: {sentence}\n\n{traceback}".rstrip())
