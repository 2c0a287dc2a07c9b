"""The command by which mpirun starts a job's ranks on the hosts of a file."""

import shutil
import socket
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from paceline.config import environment
from paceline.core.errors import ConfigurationError

_PASSED_ON = (
    *("ACCELERATE_", "PACELINE_", "FSDP_", "PARALLELISM_CONFIG_", "TORCH_", "GLOO_", "NCCL_", "OMP_"),
    *("PYTHONPATH", "LD_LIBRARY_PATH"),
)
"""How the names of the launcher's own variables begin that Open MPI is to give the ranks on other hosts."""


@dataclass(frozen=True)
class Hostfile:
    """A file with a host on each line, in the notation of Open MPI or of MPICH."""

    path: Path
    hosts: list[str]

    @staticmethod
    def read(name: str) -> "Hostfile":
        """Read the hosts' names. Their counts of slots do not matter, since the launch has its own."""
        path = Path(name).expanduser()
        if not path.is_file():
            raise ConfigurationError(f"The mpirun_hostfile {path} does not exist. Write one, with a host on each line.")
        try:
            lines = path.read_text(encoding="utf-8-sig").splitlines()
        except UnicodeDecodeError:
            raise ConfigurationError(f"The mpirun_hostfile {path} is not UTF-8 text. Save it as UTF-8.") from None
        entries = [words[0] for line in lines if (words := line.partition("#")[0].split())]
        hosts = list(dict.fromkeys(entry.partition(":")[0] for entry in entries))
        if not hosts:
            raise ConfigurationError(f"The mpirun_hostfile {path} names no host. Write one on each line.")
        return Hostfile(path, hosts)


def command(
    hostfile: Hostfile, machines: int, per_machine: int, variables: Mapping[str, str], script: Sequence[str]
) -> list[str]:
    """mpirun's arguments for `per_machine` ranks on each of the first hosts. It must itself have the `variables`."""
    program = shutil.which("mpirun") or shutil.which("mpiexec")
    if program is None:
        raise ConfigurationError("mpirun_hostfile needs mpirun, and none is on the PATH. Install Open MPI or MPICH.")
    if ":" in script:
        raise ConfigurationError("mpirun takes a lone `:` for the start of another program. Leave that argument out.")
    hosts = hostfile.hosts[:machines]
    count = ["-n", str(machines * per_machine)]
    version = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    if "Open MPI" not in version and "OpenRTE" not in version:  # The others pass all variables on.
        return [program, "-hosts", ",".join(hosts), "-ppn", str(per_machine), *count, *script]
    names = {*environment.starting_with(*_PASSED_ON), *variables, "TORCHELASTIC_RESTART_COUNT", environment.LAUNCHED_AT}
    passed_on = [argument for name in sorted(names) for argument in ("-x", name)]
    slots = ",".join(f"{host}:{per_machine}" for host in hosts)
    # A rank that is bound to one core would share it with its loader's workers.
    return [program, "--host", slots, *count, "--map-by", "slot", "--bind-to", "none", *passed_on, *script]


def free_port() -> int:
    """One on this machine, for the ranks of a job that has no other."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])
