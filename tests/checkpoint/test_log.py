"""Each save and each load is logged, once for the job."""

import logging
import re

import ranks
from loops import Job


def test_saves_and_loads_are_logged_by_the_main_rank(tmp_path):
    def work():
        lines = []
        handler = logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        logging.getLogger("paceline").addHandler(handler)
        logging.getLogger("paceline").setLevel(logging.INFO)
        job = Job(project_dir=tmp_path)
        job.accelerator.resume()
        for x, y in job.train:
            job.step(x, y)
            job.accelerator.checkpoint(every=4)
        job.accelerator.save_state(tmp_path / "mine")
        job.accelerator.end_training()
        Job(project_dir=tmp_path).accelerator.resume()
        Job().accelerator.load_state(tmp_path / "mine")
        return [re.sub(r"in [\d.]+ s", "in a while", line.replace(str(tmp_path), "run")) for line in lines]

    assert ranks.run(2, work) == [
        [
            "No checkpoint under run. Starting afresh.",
            "Saved run/checkpoints/checkpoint_0 at update 4, epoch 0, in a while.",
            "Saved run/mine at update 5, epoch 0, in a while.",
            "Resumed from run/checkpoints/checkpoint_0 at update 4, epoch 0.",
            "Loaded run/mine at update 5, epoch 0.",
        ],
        [],
    ]
