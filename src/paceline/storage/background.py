"""One save in flight, whose error is never lost."""

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable

from paceline.core.errors import CheckpointError


class Background:
    def __init__(self, work: Callable[[], None]) -> None:
        self._error: BaseException | None = None
        self._process = os.getpid()
        # Not a daemon, so the interpreter waits for it at exit.
        self._thread = threading.Thread(target=self._run, args=(work,), name="paceline-save", daemon=False)
        self._thread.start()

    @property
    def failed(self) -> bool:
        return self._error is not None

    def wait(self) -> None:
        self._thread.join()
        atexit.unregister(self._report)
        if (error := self._error) is not None:
            self._error = None
            raise CheckpointError(f"A save in the background failed. {error}") from error

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._error = error
            atexit.register(self._report)

    def _report(self) -> None:
        """No call came that could raise the error. The process must still not look as if it had succeeded."""
        if self._error is not None and os.getpid() == self._process:
            traceback.print_exception(self._error)
            print("Paceline: the last save failed in the background.", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)  # An exception in an exit handler leaves the exit code as it is.
