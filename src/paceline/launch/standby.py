"""The launcher's standby: an interpreter that has imported torch, from which the ranks of a restart are forked.

`standby_process` is its other side. The ranks of a first attempt always start cold, and so does any rank for which
the standby cannot stand in. The forks become the launcher's own children, so they do not depend on the standby.
"""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence

from paceline.config import environment
from paceline.core import system

_MODULE = "paceline.launch.standby_process"
_ANSWER_SECONDS = 120
"""The first answer comes after the imports."""


def can_stand_in(command: Sequence[str]) -> bool:
    """Whether a fork can do what this command does: run a script or a module in the launcher's own Python."""
    if sys.platform != "linux" or list(command[:2]) != [sys.executable, "-u"]:
        return False
    return command[2] == "-m" or (command[3].endswith(".py") and os.path.isfile(command[3]))


class ForkedChild:
    """A rank that the standby has forked, behind the part of `Popen` that is used here."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._code: int | None = None

    def poll(self) -> int | None:
        """The exit code, once it has ended."""
        if self._code is None:
            ended, status = os.waitpid(self.pid, os.WNOHANG)
            self._code = os.waitstatus_to_exitcode(status) if ended else None
        return self._code


class Standby:
    """`variables` are those that the job's ranks have in common. `say` shows a sentence."""

    def __init__(
        self, command: Sequence[str], variables: dict[str, str], imports: Sequence[str], say: Callable[[str], None]
    ) -> None:
        self._say = say
        self._is_usable = True
        self._socket, others_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(_ANSWER_SECONDS)
        with others_end:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", _MODULE, ",".join(imports), *command[2:]],
                env=environment.for_children(**variables),
                stdin=others_end.fileno(),
                start_new_session=True,
            )

    @property
    def has_died(self) -> bool:
        """Whether something has killed it. One that has given up would do so again."""
        return (self._process.poll() or 0) < 0 and self._is_usable

    def fork(self, variables: dict[str, str], stdout: str | None, stderr: str | None) -> ForkedChild | None:
        """Start a rank with these variables and log files. None if it has to start cold."""
        if not self._is_usable:
            return None
        request = json.dumps({"variables": variables, "stdout": stdout, "stderr": stderr}).encode()
        try:
            with system.adopting_orphans():
                socket.send_fds(self._socket, [request], [0])
                answer = json.loads(self._socket.recv(1 << 16))
        except (OSError, ValueError):
            if self.has_died:
                return None
            answer = {"refusal": "it does not answer"}
        if "pid" in answer:
            return ForkedChild(answer["pid"])
        self._is_usable = False
        self._say(f"the processes start without the standby, because {answer['refusal']}.")
        self.close()
        return None

    def close(self) -> None:
        """End the standby. Without a launcher it ends by itself."""
        self._socket.close()
        self._process.kill()
        self._process.wait()
