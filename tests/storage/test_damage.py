"""Checkpoints whose files are changed, cut, missing or of a newer format."""

import json
import os
import shutil
from pathlib import Path

import pytest
import ranks
import torch
from loops import Job, digest
from saving import Holder, cut, flip, numbered

from paceline import (
    Accelerator,
    CheckpointError,
    DamagedCheckpointError,
    PacelineWarning,
)
from paceline.storage.manifest import VERSION, Manifest


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("damage", [flip, cut, Path.unlink])
def test_damage_to_any_file_is_named_and_resume_falls_back(tmp_path, damage, size):
    def work():
        job = Job(**numbered(tmp_path / "whole"))
        job.accelerator.register_for_checkpointing(Holder(job.accelerator.process_index))
        saved = []
        for epochs in (1, 2):
            job.fit(epochs)
            job.accelerator.save_state()
            saved.append(digest(job.model))
        names = sorted(os.listdir(tmp_path / "whole/checkpoints/checkpoint_1"))
        for name in names:
            newest = tmp_path / name / "checkpoints/checkpoint_1"
            if job.accelerator.is_main_process:
                shutil.copytree(tmp_path / "whole", tmp_path / name)
                damage(newest / name)
            job = Job(seed=1, project_dir=tmp_path / name)
            job.accelerator.register_for_checkpointing(Holder())
            before = digest(job.model), torch.get_rng_state().tolist()
            with pytest.raises(DamagedCheckpointError, match=f"checkpoint_1/{name} is"):
                job.accelerator.load_state(newest)
            assert (digest(job.model), torch.get_rng_state().tolist()) == before
            with pytest.warns(PacelineWarning, match=f"checkpoint_1/{name} is.*older checkpoint"):
                assert job.accelerator.resume().endswith("checkpoint_0")
            assert digest(job.model) == saved[0]
        return len(names)

    assert ranks.run(size, work) == [{1: 7, 2: 9}[size]] * size  # The two ranks' buffers are equal, and share a file.


def test_every_changed_byte_of_the_manifest_is_noticed(tmp_path):
    Accelerator().save_state(tmp_path)
    path = tmp_path / "paceline.json"
    original = path.read_bytes()
    for at in range(len(original)):
        path.write_bytes(original[:at] + bytes([original[at] ^ 1]) + original[at + 1 :])
        with pytest.raises(CheckpointError, match=r"paceline\.json"):
            Manifest.read(path)


def test_resume_starts_afresh_only_where_there_is_no_checkpoint(tmp_path):
    accelerator = Accelerator(project_dir=tmp_path / "run")
    assert accelerator.resume() is None
    saved = Path(accelerator.checkpoint())
    accelerator.end_training()
    flip(saved / "state.safetensors")
    with pytest.raises(DamagedCheckpointError, match=r"No checkpoint under .* is whole"):
        accelerator.resume()


def test_newer_format_is_refused_by_name_and_not_passed_over(tmp_path):
    accelerator = Accelerator(**numbered(tmp_path))
    path = Path([accelerator.save_state() for _ in range(2)][1], "paceline.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": VERSION + 1}))
    with pytest.raises(CheckpointError, match=f"newer format version {VERSION + 1}"):
        accelerator.resume()


@pytest.mark.parametrize("how", ["parent", "absolute", "link", "linked file"])
def test_manifest_cannot_point_outside_its_directory(tmp_path, how):
    accelerator = Accelerator(**numbered(tmp_path, 1))
    saved, outside = Path(accelerator.save_state()), tmp_path / "checkpoints" / "mine"
    manifest = Manifest.read(saved / "paceline.json")
    shutil.copy2(saved / "state.safetensors", outside)
    (saved / "link").symlink_to(outside.parent)
    (saved / "mine").symlink_to(outside)
    name = {"parent": "../mine", "absolute": str(outside), "link": "link/mine", "linked file": "mine"}[how]
    (saved / "paceline.json").write_text(
        Manifest({**manifest.files, name: manifest.files["state.safetensors"]}, manifest.info).text()
    )
    with pytest.raises(DamagedCheckpointError, match="outside"):
        accelerator.load_state(saved)
    accelerator.save_state()
    assert outside.exists()
