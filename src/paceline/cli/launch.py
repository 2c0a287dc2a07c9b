"""Run a script on several processes."""

import argparse
import contextlib
import logging
import os
import signal
import sys
import time
from concurrent.futures import Future
from threading import Thread
from typing import Any

from paceline.cli import arguments
from paceline.cli.arguments import add, at_least
from paceline.core import environment
from paceline.core.errors import PREEMPTED, ConfigurationError

_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add(
        parser,
        "num_processes",
        type=at_least(1),
        metavar="N",
        help="on all machines together (default: one for each GPU, or 1)",
    )
    add(parser, "cpu", action="store_true", help="use no GPU")
    add(parser, "multi_gpu", action="store_true", help="fail if there is no GPU")
    add(parser, "mixed_precision", type=str.lower, choices=("no", "fp16", "bf16"), help="unless the script sets it")
    add(parser, "gradient_accumulation_steps", type=at_least(1), metavar="N", help="unless the script sets it")
    add(parser, "dynamo_backend", metavar="NAME", help="compile models with this back end, unless the script sets one")
    add(parser, "num_cpu_threads_per_process", type=at_least(1), metavar="N", help="default: 1, with several processes")
    add(parser, "num_machines", type=at_least(1), default=1, metavar="N")
    add(parser, "machine_rank", type=at_least(0), default=0, metavar="N")
    add(parser, "main_process_ip", metavar="ADDRESS", help="of machine 0")
    add(
        parser,
        "main_process_port",
        type=at_least(0),
        metavar="PORT",
        help="default: a free one, or 29500 with several machines",
    )
    add(
        parser,
        "grace_period",
        type=at_least(0),
        default=300,
        metavar="SECONDS",
        help="from SIGTERM or Ctrl-C until the processes are killed (default: 300)",
    )
    add(parser, "module", "-m", action="store_true", help="SCRIPT is a module, as with python -m")
    add(parser, "no_python", action="store_true", help="SCRIPT is a program")
    arguments.add_script(parser)


def run(options: argparse.Namespace) -> int:
    if options.module and options.no_python:
        raise ConfigurationError("Use --module or --no_python, not both.")
    script, *rest = arguments.script_command(options, is_file=not (options.module or options.no_python))
    processes = _processes_here(options)
    environment.update(_variables(options))
    from torch.distributed import run as torchrun

    logging.disable(logging.ERROR)  # The agent's own account of a failure would bury the script's traceback.
    parsed = torchrun.parse_args([*_rendezvous(options), f"--nproc-per-node={processes}", "script"])
    parsed.module, parsed.no_python = options.module, options.no_python
    # The agent fills in "${local_rank}" and the like. Doubling each "$" leaves the user's text as it is.
    parsed.training_script = script if options.no_python else script.replace("$", "$$")
    parsed.training_script_args = [argument.replace("$", "$$") for argument in rest]
    return _supervise(lambda: torchrun.run(parsed), options.grace_period)


def _processes_here(options: argparse.Namespace) -> int:
    import torch

    devices = 0 if options.cpu or not torch.accelerator.is_available() else torch.accelerator.device_count()
    if options.multi_gpu and not devices:
        raise ConfigurationError("--multi_gpu needs GPUs, and this launch has none. Leave it out.")
    if options.machine_rank >= options.num_machines:
        raise ConfigurationError(
            f"--machine_rank {options.machine_rank} is not valid. Use 0 to {options.num_machines - 1}."
        )
    total: int = options.num_processes or max(devices, 1) * options.num_machines
    if total % options.num_machines:
        raise ConfigurationError(
            f"--num_processes {total} counts the processes of all machines, so it must be a multiple of "
            f"--num_machines {options.num_machines}."
        )
    return int(total // options.num_machines)


def _variables(options: argparse.Namespace) -> dict[str, str]:
    values = {
        environment.USE_CPU: options.cpu or None,
        environment.MIXED_PRECISION: options.mixed_precision,
        environment.ACCUMULATION_STEPS: options.gradient_accumulation_steps,
        environment.DYNAMO_BACKEND: options.dynamo_backend,
        # A program may start its ranks in a container, where this process cannot be seen.
        environment.LAUNCHER_PID: None if options.no_python else os.getpid(),
        "OMP_NUM_THREADS": options.num_cpu_threads_per_process,
    }
    return {name: str(value) for name, value in values.items() if value is not None}


def _rendezvous(options: argparse.Namespace) -> list[str]:
    if options.num_machines == 1 and not options.main_process_port:
        return ["--standalone", f"--local-addr={options.main_process_ip or '127.0.0.1'}"]
    if options.num_machines > 1 and not options.main_process_ip:
        raise ConfigurationError("Several machines need --main_process_ip, the address of machine 0.")
    return [
        f"--nnodes={options.num_machines}",
        f"--node-rank={options.machine_rank}",
        f"--master-addr={options.main_process_ip or '127.0.0.1'}",
        f"--master-port={options.main_process_port or 29500}",
    ]


def _supervise(agent: Any, grace_period: int) -> int:
    """Run torch's agent in a thread. In the main one it would take the signals, and forget the ranks' exit codes."""
    outcome: Future[None] = Future()
    caught: list[int] = []

    def work() -> None:
        try:
            outcome.set_result(agent())
        except BaseException as error:
            outcome.set_exception(error)

    for number in (*_ENDING, signal.SIGUSR1):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda number, _: caught.append(number))
    Thread(target=work, daemon=True).start()
    deadline = None
    while not outcome.done():
        time.sleep(0.05)
        if caught:
            received = caught.pop(0)
            impatient = received == signal.SIGINT and deadline is not None
            if not _signal_ranks(signal.SIGKILL if impatient else received) and not outcome.done():
                time.sleep(0.2)
                if not _signal_ranks(signal.SIGKILL) and not outcome.done():
                    return 128 + received  # No rank has started.
            if received in _ENDING and deadline is None:
                deadline = time.monotonic() + grace_period
        if deadline is not None and time.monotonic() > deadline:
            _signal_ranks(signal.SIGKILL)
    return _exit_code(outcome.exception())


def _signal_ranks(number: int) -> bool:
    import psutil

    ranks = psutil.Process().children()
    for rank in ranks:
        with contextlib.suppress(ProcessLookupError):  # It has just ended.
            whole_group = number != signal.SIGUSR1 and os.getpgid(rank.pid) == rank.pid
            (os.killpg if whole_group else os.kill)(rank.pid, number)
    return bool(ranks)


def _exit_code(error: BaseException | None) -> int:
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    if error is None:
        return 0
    if not isinstance(error, ChildFailedError):
        print(f"paceline launch: {type(error).__name__}: {error}", file=sys.stderr)
        return 1
    codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
    # The agent ends the other ranks with SIGTERM, and ranks that lose a peer fail with 1.
    rank = min(codes, key=lambda rank: (codes[rank] == -signal.SIGTERM, codes[rank] == PREEMPTED, codes[rank] == 1))
    code = codes[rank]
    if code != PREEMPTED:
        how = f"exited with code {code}" if code > 0 else f"was ended by {signal.Signals(-code).name}"
        print(f"paceline launch: process {rank} {how}.", file=sys.stderr)
    return code if code > 0 else 128 - code
