"""The `paceline` command in a process of its own, forked from the server that has already imported torch."""

import atexit
import contextlib
import ctypes
import functools
import gc
import multiprocessing
import os
import random
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import old_torch
import psutil
import ranks
import torch

from paceline.cli.main import main

PREEMPTIBLE = """
import os, sys, time, pathlib
from loops import Job
folder = pathlib.Path(sys.argv[1])
job = Job(workers=1, gradient_accumulation_steps=2, project_dir=folder)
def pause():
    job.accelerator.checkpoint(every=1000)
    if job.accelerator.updates >= 2:
        (folder / f"{job.accelerator.process_index}.pid" / str(os.getpid())).mkdir(parents=True, exist_ok=True)
        time.sleep(0.05)
job.fit(10**6, pause)
"""


class Command:
    """With `forking`, the interpreters that the command starts are forks too, which spares each some 5 s of imports.

    `first` is called in the command's process before it begins. With `merged`, stderr goes to stdout.
    """

    def __init__(self, *arguments, env=None, cwd=None, forking=False, namespace=None, first=None, merged=False):
        self._folder = tempfile.TemporaryDirectory()
        self._outputs = [Path(self._folder.name, name) for name in ("stdout", "stdout" if merged else "stderr")]
        for path in self._outputs:
            path.touch()
        variables = {**os.environ, "HF_HOME": self._folder.name, **{k: str(v) for k, v in (env or {}).items()}}
        settings = list(map(str, arguments)), variables, cwd, self._outputs, forking, namespace, first
        self._process = ranks._CONTEXT.Process(target=_command, args=settings)
        self._process.start()
        self.pid = self._process.pid

    stdout = property(lambda self: old_torch.own_output(self._outputs[0].read_text()))
    stderr = property(lambda self: old_torch.own_errors(self._outputs[1].read_text()))
    returncode = property(lambda self: self._process.exitcode)

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, seconds=240):
        self._process.join(seconds)
        assert self.returncode is not None, f"the command hangs:\n{self.stdout}{self.stderr}"
        return self.returncode

    def members(self):
        return psutil.Process(self.pid).children(recursive=True)

    def until(self, condition):
        """Wait for something that has to happen while the command runs."""
        wait_until(lambda: condition() or self.returncode is not None)
        assert condition(), f"the command ended with {self.returncode}:\n{self.stdout}{self.stderr}"

    def kill(self):
        """The command and all that it started, as when a machine is lost."""
        if self.returncode is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                members = [psutil.Process(self.pid), *self.members()]
                for number in (signal.SIGSTOP, signal.SIGKILL):
                    for member in members:
                        with contextlib.suppress(psutil.NoSuchProcess):
                            member.send_signal(number)
            self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()


def run(*arguments, **options):
    with Command(*arguments, **options) as command:
        command.wait()
    return command


def script(folder, text):
    (folder / "job.py").write_text(text)
    return folder / "job.py"


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _command(arguments, variables, cwd, outputs, forking, namespace, first):
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(cwd or ".")
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if namespace:
        assert ctypes.CDLL(None).setns(os.open(f"/run/netns/{namespace}", os.O_RDONLY), 0) == 0
    if first:
        first()
    if forking:
        subprocess.Popen = _Forking
    sys.exit(main(arguments))


class _Forking(subprocess.Popen):
    def __init__(self, args, env=None, **options):
        if args[0] == sys.executable and args[1] != "-P":  # That is a bucket's helper, which imports no torch.
            options["preexec_fn"] = functools.partial(_interpret, list(args[1:]), dict(env or os.environ))
        super().__init__(args, env=env, **options)


def _interpret(arguments, variables):
    """Do what `python ARGUMENTS` would, and never return."""
    gc.freeze()
    gc.enable()
    # Inherited objects still hold their descriptors' numbers, so no new file may get one of those.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2, nothing}:
        os.dup2(nothing, descriptor, inheritable=False)
    os.environ.clear()
    os.environ.update(variables)
    atexit._clear()
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.util._finalizer_registry.clear()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.seed()
    np.random.seed()
    random.seed()
    sys.stdout.reconfigure(line_buffering=True)
    while arguments[0] in ("-u", "--"):
        del arguments[0]
    code = 1
    try:
        try:
            if arguments[0] == "-m":
                sys.argv = arguments[1:]
                runpy.run_module(arguments[1], run_name="__main__")
            else:
                sys.argv = arguments
                runpy.run_path(arguments[0], run_name="__main__")
            code = 0
        except SystemExit as error:
            code = error.code or 0
        except BaseException:
            sys.excepthook(*sys.exc_info())
        threading._shutdown()
        multiprocessing.util._exit_function()
        atexit._run_exitfuncs()
        sys.stdout.flush()
    finally:
        os._exit(code)
