"""The share of the demo's training on 2 processes that the checks of replicas and of loaded states take."""

import functools
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import main, seconds, spread

from paceline import PartialState, broadcast_object_list
from paceline.checkpoint.components.records import EqualReplicas
from paceline.core import differences
from paceline.examples import train_language_model
from paceline.training.replicas import ReplicaCheck

ROUNDS = 5


def share() -> None:
    """A run and a resume of it. The time inside the checks includes their waits for the other process."""
    spent: list[float] = []
    depth = 0

    def timed(check: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(check)
        def call(*args: Any) -> Any:
            nonlocal depth
            start = time.perf_counter()
            depth += 1
            result = check(*args)
            depth -= 1
            spent.append(0 if depth else time.perf_counter() - start)
            return result

        return call

    between = differences.between
    differences.between = timed(lambda *args: iter(list(between(*args))))
    for owner, name in ((ReplicaCheck, "note_pass"), (ReplicaCheck, "note_joint_pass"), (EqualReplicas, "capture")):
        setattr(owner, name, timed(getattr(owner, name)))
    state = PartialState()
    (folder,) = broadcast_object_list([tempfile.mkdtemp() if state.is_main_process else None])
    shares = []
    for number in range(ROUNDS):
        sys.argv[1:] = [differences.__file__, "--project_dir", str(Path(folder, str(number)))]
        spent.clear()
        total = seconds(train_language_model.main) + seconds(train_language_model.main)
        shares.append(100 * sum(spent) / total)
    if state.is_main_process:
        shutil.rmtree(folder)
        print(f"The checks take {spread(shares)} % of the time.")


if __name__ == "__main__":
    main({"share": share}, processes=2)
