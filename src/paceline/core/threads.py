"""Running a function on several items at once."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 4


def in_parallel(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`map`, for work that lets go of the interpreter's lock.

    `concurrent.futures` refuses work once the script has ended, and the last save is often still being written then.
    """
    results: list[Any] = [None] * len(items)
    errors: list[BaseException] = []
    waiting = iter(range(len(items)))

    def work() -> None:
        try:
            for number in waiting:
                results[number] = function(items[number])
        except BaseException as error:
            errors.append(error)

    helpers = [start(work, "paceline-helper") for _ in range(min(len(items), _THREADS) - 1)]
    work()
    for helper in filter(None, helpers):
        helper.join()
    if errors:
        raise errors[0]
    return results


def start(work: Callable[[], object], name: str, daemon: bool = False) -> threading.Thread | None:
    """Run a function in a new thread. Python 3.12 starts none once the script has ended, and then this one does it."""
    thread = threading.Thread(target=work, name=name, daemon=daemon)
    try:
        thread.start()
    except RuntimeError:
        work()
        return None
    return thread
