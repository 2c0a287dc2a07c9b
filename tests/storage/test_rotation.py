"""Numbered checkpoints, and the user's own files among Paceline's."""

import os
from pathlib import Path

import pytest
from loops import Job, digest
from saving import numbered
from torch import nn

from paceline import (
    Accelerator,
    PacelineWarning,
)


def test_rotation_keeps_the_newest_continues_numbers_and_spares_users_files(tmp_path):
    for _ in range(2):
        accelerator = Accelerator(**numbered(tmp_path, 2))
        accelerator.resume()
        for _ in range(6):
            saved = Path(accelerator.save_state())
            if saved.name == "checkpoint_3":
                (saved / "notes.txt").write_text("mine")
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["checkpoint_10", "checkpoint_11", "checkpoint_3"]
    assert os.listdir(tmp_path / "checkpoints/checkpoint_3") == ["notes.txt"]
    assert (accelerator.resume(), accelerator.save_iteration) == (str(saved), 12)


def test_checkpoint_rotates_only_its_own(tmp_path):
    job = Job(**numbered(tmp_path))
    job.accelerator.save_state()
    job.fit(1, lambda: job.accelerator.checkpoint(every=3, keep=1))
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["checkpoint_0", "checkpoint_3"]


def test_saving_into_the_users_folder_deletes_only_what_paceline_wrote(tmp_path):
    mine = {"notes.txt": "a", "model.safetensors": "b", "model_7.safetensors": "c"}
    for name, text in mine.items():
        (tmp_path / name).write_text(text)
    accelerator = Accelerator()
    accelerator.prepare(nn.Linear(1, 1), nn.Linear(1, 1), nn.Linear(1, 1))
    with pytest.warns(PacelineWarning, match=r"now model\.safetensors\.replaced-1"):
        accelerator.save_state(tmp_path)
    (tmp_path / "model_2.safetensors").write_text("d")
    accelerator = Accelerator()
    accelerator.prepare(nn.Linear(1, 1))
    accelerator.save_state(tmp_path)
    kept = ["notes.txt", "model.safetensors.replaced-1", "model_7.safetensors", "model_2.safetensors"]
    assert [(tmp_path / name).read_text() for name in kept] == list("abcd")
    assert not (tmp_path / "model_1.safetensors").exists()


def test_resume_prefers_numbered_checkpoints_and_notices_others(tmp_path):
    accelerator = Accelerator(project_dir=tmp_path)
    accelerator.save_state(tmp_path / "saves" / "step_1")
    with pytest.warns(PacelineWarning, match="starts afresh.*saves/step_1"):
        assert accelerator.resume() is None
    saved = accelerator.checkpoint()
    accelerator.save_state(tmp_path / "averaged")
    accelerator.end_training()
    assert accelerator.resume() == saved
    for name in ("paceline.json", "state.safetensors"):
        Path(saved, name).unlink()
    with pytest.warns(PacelineWarning, match=r"paceline\.json is missing"):
        assert accelerator.resume() == str(tmp_path / "averaged")


def test_weights_that_were_moved_into_place_are_not_taken_for_pacelines(tmp_path):
    accelerator, model = Accelerator(), nn.Linear(2, 2)
    accelerator.save(nn.Linear(2, 2).state_dict(), tmp_path / "best", safe_serialization=True)
    best = (tmp_path / "best").read_bytes()
    accelerator.save_model(model, tmp_path)
    (tmp_path / "best").replace(tmp_path / "model.safetensors")
    with pytest.warns(PacelineWarning, match="replaced-1"):
        accelerator.save_model(model, tmp_path)
    assert (tmp_path / "model.safetensors.replaced-1").read_bytes() == best


def test_save_model_into_a_checkpoints_folder_leaves_it_loadable(tmp_path):
    job = Job(project_dir=tmp_path)
    job.accelerator.save_state(tmp_path)
    want = digest(job.model)
    job.fit(1)
    with pytest.warns(PacelineWarning, match="replaced-1"):
        job.accelerator.save_model(job.model, tmp_path)
    job.accelerator.resume()
    assert digest(job.model) == want
