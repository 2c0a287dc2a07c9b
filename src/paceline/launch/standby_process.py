"""The standby's own process: `python -m paceline.launch.standby_process IMPORTS (-m MODULE | -- SCRIPT) ARGS`.

1. It imports torch and Paceline, and the modules in IMPORTS. If that has started a GPU's driver, no fork could use
   the GPU, and it refuses every request.
2. For each request on its stdin, a socket, it forks a rank. It ends when the launcher closes that socket, or dies.
3. The fork takes on what a new interpreter would have of its own, and runs the script.

A library reads some environment variables as it is imported. If the script changes one before its first import of a
library that is loaded already, the fork replaces itself with a new interpreter.
"""

import builtins
import gc
import importlib
import importlib.machinery
import json
import os
import runpy
import socket
import sys
import time
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paceline.config import environment

# torch imports its compiler for the first optimizer, and that takes as long as torch itself.
_IMPORTS = ("torch", "torch._dynamo", "torch.distributed.fsdp", "paceline._api")
_READ_WHEN_USED = (
    *("ACCELERATE_", "PACELINE_", "MASTER_", "NCCL_", "GLOO_", "CUDA_VISIBLE_DEVICES", "CUBLAS_WORKSPACE_CONFIG"),
    *("AWS_", "MLFLOW_", "TOKENIZERS_", "WANDB_"),
)
"""How the names of variables begin that make no difference to an import."""
_READ_BY_NO_DEFAULT_IMPORT = ("HF_", "TRANSFORMERS_")
_DRIVERS = ("/dev/nvidia-uvm", "/dev/kfd", "/dev/dri/")
"""A process has one of these open once CUDA, ROCm or Intel's runtime has started."""


def main() -> None:
    """Serve the launcher. In a fork this goes on to run the script."""
    extra_imports = [name for name in sys.argv[1].split(",") if name]
    command = sys.argv[2:]
    if command[0] != "-m" and not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(command[1]))
    loaded_before = set(sys.modules)
    refusal = _import_all([*_IMPORTS, *extra_imports])
    packages = {name.partition(".")[0] for name in sys.modules.keys() - loaded_before} - sys.stdlib_module_names
    gc.freeze()  # Collections in the forks would touch every page of these modules, and so copy it.
    if not _serve(refusal):
        return
    harmless = _READ_WHEN_USED if extra_imports else _READ_WHEN_USED + _READ_BY_NO_DEFAULT_IMPORT
    _watch_first_import(packages, harmless, command)
    _run_as_main(command)


def _import_all(names: Sequence[str]) -> str | None:
    """Returns why no rank can be forked from here, if none can."""
    for name in names:
        try:
            importlib.import_module(name)
        except Exception as error:
            return f"it could not import {name} ({type(error).__name__}: {error})"
        if has_started_driver():
            return f"importing {name} starts the GPU's driver, which a forked process cannot use"
        if "accelerate" in sys.modules and not _is_pacelines(sys.modules["accelerate"]):
            return (
                f"importing {name} loads Accelerate itself, after which no script could put Paceline in its place. "
                "Before it, name a module that calls paceline.compat.activate()"
            )
    return None


def _is_pacelines(module: types.ModuleType) -> bool:
    return Path(str(module.__file__)).resolve().is_relative_to(Path(__file__).resolve().parents[1])


def has_started_driver() -> bool:
    """Whether this process has used a GPU, if only to ask whether there is one."""
    descriptors = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
    torch = sys.modules["torch"]
    is_open = any(os.path.realpath(path).startswith(_DRIVERS) for path in descriptors)
    return is_open or torch.cuda.is_initialized() or torch.xpu.is_initialized()


def _serve(refusal: str | None) -> bool:
    """Returns True in a fork that has become a rank, and False in the standby once the launcher is gone."""
    launcher = socket.socket(fileno=os.dup(0))
    while True:
        try:
            request, descriptors, *_ = socket.recv_fds(launcher, 1 << 20, 1)
            if not request:
                return False
            pid = None if refusal else _fork_orphan()
            if pid == 0:
                launcher.close()
                _become_rank(json.loads(request), descriptors[0])
                return True
            os.close(descriptors[0])
            launcher.send(json.dumps({"refusal": refusal} if refusal else {"pid": pid}).encode())
        except ConnectionError:
            return False


def _fork_orphan() -> int:
    """`fork`, through a process in between that ends at once. The launcher adopts the result."""
    read_end, write_end = os.pipe()
    between = os.fork()
    if between == 0:
        first_parent = os.getpid()
        if (pid := os.fork()) != 0:
            os.write(write_end, str(pid).encode())
            os._exit(0)
        os.setsid()
        while os.getppid() == first_parent:
            time.sleep(0.001)
    os.close(write_end)
    with open(read_end) as answer:
        pid = 0 if between == 0 else int(answer.read())  # It ends once the rank leads its own process group.
    if between != 0:
        os.waitpid(between, 0)
    return pid


def _become_rank(request: dict[str, Any], stdin: int) -> None:
    os.dup2(stdin, 0)
    os.close(stdin)
    for number, path in enumerate((request["stdout"], request["stderr"]), start=1):
        if path:
            with open(path, "w") as file:
                os.dup2(file.fileno(), number)
    environment.update(request["variables"])
    # Python's own generator is seeded anew by the fork.
    sys.modules["torch"].default_generator.seed()
    sys.modules["numpy"].random.seed()


def _watch_first_import(packages: set[str], harmless: tuple[str, ...], command: Sequence[str]) -> None:
    at_start = environment.for_children()
    folder = os.getcwd()
    plain_import = builtins.__import__

    def checked_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if level == 0 and name.partition(".")[0] in packages and name != "paceline":
            changed = sorted({key for key, _ in at_start.items() ^ environment.for_children().items()})
            if relevant := [key for key in changed if not key.startswith(harmless)]:
                _start_cold(relevant, command, at_start, folder)
            if name.partition(".")[0] in ("torch", "paceline") and builtins.__import__ is checked_import:
                builtins.__import__ = plain_import
                packages.clear()
        return plain_import(name, globals, locals, fromlist, level)

    builtins.__import__ = checked_import


def _start_cold(changed: list[str], command: Sequence[str], variables: dict[str, str], folder: str) -> None:
    if variables.get("LOCAL_RANK") == "0":
        print(
            f"Paceline: the script sets {', '.join(changed)} before it imports torch, so it starts without the "
            "standby. For quicker restarts, set that in the launcher's environment.",
            file=sys.stderr,
        )
    os.chdir(folder)
    os.execve(sys.executable, [sys.executable, "-u", *command], variables)


def _run_as_main(command: Sequence[str]) -> None:
    how, target, *arguments = command
    sys.argv = [target, *arguments]
    sys.orig_argv = [sys.executable, "-u", *command]
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    if how == "-m":
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]  # It is what `python -m` calls.
        return
    path = os.path.join(os.getcwd(), target)
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    exec(loader.source_to_code(loader.get_data(path), path), vars(module))


if __name__ == "__main__":
    # Under its own name, so that no frame of it passes for the script's.
    importlib.import_module("paceline.launch.standby_process").main()
