"""When `checkpoint()` saves, and the save in flight."""

import os
import threading
from datetime import timedelta

import pytest
import ranks
from loops import Job
from torch import nn

from paceline import (
    Accelerator,
    CheckpointError,
)
from paceline.checkpoint import schedule
from paceline.storage import tensor_files as parts


def test_background_save_returns_early_holds_that_moment_and_reuses_its_buffers(tmp_path, monkeypatch):
    go, write, addresses = threading.Event(), parts.write_tensors, []

    def held_up(tensors, path):
        go.wait(30)
        addresses.extend(it.data_ptr() for it in tensors.values() if path.name == "model.safetensors")
        return write(tensors, path)

    monkeypatch.setattr(parts, "write_tensors", held_up)
    accelerator = Accelerator()
    model = accelerator.prepare(nn.Linear(2, 2, bias=False))
    for value in (1.0, 2.0):
        go.clear()
        nn.init.constant_(model.weight, value)
        accelerator.save_state(tmp_path / str(value), blocking=False)
        nn.init.zeros_(model.weight)
        assert not (tmp_path / str(value)).exists()
        go.set()
        accelerator.load_state(tmp_path / str(value))
        assert model.weight.eq(value).all()
    assert addresses[0] == addresses[1] != model.weight.data_ptr()


@pytest.mark.parametrize("call", ["wait_for_checkpoint", "end_training", "save_state", "checkpoint"])
def test_error_in_the_background_is_raised_on_every_rank(tmp_path, call):
    (tmp_path / "file").touch()

    def work():
        import time

        accelerator = Accelerator(project_dir=tmp_path)
        accelerator.save_state(tmp_path / "file" / "below", blocking=False)
        arguments = {"save_state": [tmp_path / "fine"], "checkpoint": [1000]}.get(call, [])
        with pytest.raises(CheckpointError, match=r"background failed.*Not a directory"):
            for _ in range(500 if call == "checkpoint" else 1):
                getattr(accelerator, call)(*arguments)
                time.sleep(0.01)
        return accelerator.save_state(tmp_path / "fine")

    assert ranks.run(3, work) == [str(tmp_path / "fine")] * 3


def test_checkpoint_counts_updates_once_each_and_never_inside_a_window(tmp_path):
    for every, want in [(None, [0, 1, 2, 3, 4]), (2, [2, 4])]:
        job, saved = Job(gradient_accumulation_steps=3, project_dir=tmp_path), []

        def pause(accelerator=job.accelerator, every=every, saved=saved):
            for _ in range(2):
                if accelerator.checkpoint(every):
                    saved.append((accelerator.updates, accelerator.step))

        job.fit(1, pause)
        assert saved == [(update, 0) for update in want]
    assert len(os.listdir(tmp_path / "checkpoints")) == 2


def test_checkpoint_by_time_follows_the_main_processs_clock(tmp_path):
    def work():
        from paceline.checkpoint import schedule as saver

        class Clock:
            @staticmethod
            def monotonic():
                return 60 * job.accelerator.updates * (job.accelerator.process_index + 1) if job else 0

        job, saver.time, saved = None, Clock, []
        job = Job(project_dir=tmp_path)
        accelerator = job.accelerator
        job.fit(2, lambda: accelerator.checkpoint(timedelta(minutes=3)) and saved.append(accelerator.updates))
        return saved

    assert ranks.run(2, work) == [[4, 8]] * 2


@pytest.mark.parametrize(
    ("every", "updates", "saved_at", "time_is_up", "due"),
    [
        (None, 0, None, False, True),
        (None, 3, 3, False, False),
        (5, 4, None, False, False),
        (5, 5, None, False, True),
        (5, 9, 5, True, False),
        (5, 11, 7, False, True),  # The script made no call at update 10.
        (timedelta(hours=1), 8, 7, False, False),
        (timedelta(hours=1), 8, 7, True, True),
        (timedelta(hours=1), 7, 7, True, False),
    ],
)
def test_save_is_due_once_for_each_interval(every, updates, saved_at, time_is_up, due):
    assert schedule.is_due(every, updates, saved_at, time_is_up) == due
