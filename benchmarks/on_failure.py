"""What `on_failure=True` adds to a step of the demo on 2 processes. In one run, only every other update is marked."""

import statistics
import sys
import tempfile
import time
from itertools import pairwise

from harness import main

from paceline import PartialState, broadcast_object_list
from paceline.checkpoint.failure.project import ProjectRescue
from paceline.examples import train_language_model

EPOCHS = 20


def cost() -> None:
    mark = ProjectRescue.mark
    starts: list[float] = []
    inside: list[float] = []

    def every_other(*args: object) -> None:
        starts.append(time.perf_counter())
        if len(starts) % 2:
            mark(*args)
            inside.append(time.perf_counter() - starts[-1])

    ProjectRescue.mark = every_other
    state = PartialState()
    with tempfile.TemporaryDirectory() as own_folder:
        (folder,) = broadcast_object_list([own_folder])
        sys.argv[1:] = [statistics.__file__, "--project_dir", folder, "--epochs", str(EPOCHS)]
        train_language_model.main()
        state.wait_for_everyone()
    steps = [later - earlier for earlier, later in pairwise(starts)]
    marked, plain = statistics.median(steps[::2]), statistics.median(steps[1::2])
    state.print(
        f"A step takes {1000 * plain:.1f} ms, and {100 * (marked / plain - 1):.1f} % longer with its mark. "
        f"The mark takes {1000 * statistics.median(inside):.2f} ms."
    )


if __name__ == "__main__":
    main({"cost": cost}, processes=2)
