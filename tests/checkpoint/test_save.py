"""Saves with hooks, by some ranks only, and on several machines."""

import os
import shutil
import warnings
from pathlib import Path

import pytest
import ranks
import torch
from loops import Job, digest
from saving import Holder, flip, numbered
from torch import nn

from paceline import (
    Accelerator,
    DamagedCheckpointError,
    PacelineWarning,
)
from paceline.storage.manifest import Manifest


def test_hooks_take_over_a_model_and_their_files_are_part_of_the_checkpoint(tmp_path):
    def save(models, weights, folder):
        Path(folder, "adapter").mkdir()
        torch.save(weights.pop(), Path(folder, "adapter", "weights.pt"))

    def load(models, folder):
        models.pop().load_state_dict(torch.load(Path(folder, "adapter", "weights.pt")))

    def build():
        accelerator = Accelerator()
        models = accelerator.prepare(nn.Linear(2, 2), nn.Linear(3, 3))
        accelerator.register_load_state_pre_hook(load)
        return accelerator, models, accelerator.register_save_state_pre_hook(save)

    (accelerator, saved, handle), (other, loaded, _) = build(), build()
    accelerator.save_state(tmp_path)
    other.load_state(tmp_path)
    assert list(map(digest, loaded)) == list(map(digest, saved))
    flip(tmp_path / "adapter" / "weights.pt")
    with pytest.raises(DamagedCheckpointError, match=r"adapter/weights\.pt is changed"):
        other.load_state(tmp_path)
    handle.remove()
    accelerator.save_state(tmp_path / "plain")
    assert (tmp_path / "plain" / "model_1.safetensors").exists()


def test_save_on_the_main_process_alone_does_not_hang_and_says_what_it_lacks(tmp_path):
    def work():
        job = Job()
        accelerator = job.accelerator
        job.fit(1)
        if accelerator.is_main_process:
            with pytest.warns(PacelineWarning, match="only the main process's state"):
                accelerator.save_state(tmp_path / "alone")
        accelerator.wait_for_everyone()
        accelerator.save_state(tmp_path / "all")
        other = Job(seed=1)
        other.accelerator.load_state(tmp_path / "all")
        with pytest.warns(PacelineWarning, match="lacks their random generators"):
            other.accelerator.load_state(tmp_path / "alone")
        return torch.equal(job.model.module[0].weight, other.model.module[0].weight)

    assert ranks.run(3, work, env={"PACELINE_SAVE_WAIT": 2}) == [True] * 3


def test_rank_that_comes_too_late_is_told(tmp_path):
    def work():
        accelerator = Accelerator()
        with accelerator.main_process_first(), pytest.warns(PacelineWarning, match="only the main process's state"):
            accelerator.save_state(tmp_path)

    ranks.run(2, work, env={"PACELINE_SAVE_WAIT": 0})


def test_machines_agree_on_the_number_although_one_has_a_checkpoint_more(tmp_path):
    def work():
        rank = int(os.environ["RANK"])
        job = Job(0, **numbered(tmp_path / str(rank), 5, save_on_each_node=True))
        job.fit(1)
        first = Path(job.accelerator.save_state())
        if rank == 0:
            shutil.copytree(first, first.with_name("checkpoint_1"))
        return Path(job.accelerator.checkpoint()).name

    assert ranks.run(2, work, per_machine=1) == ["checkpoint_2"] * 2


@pytest.mark.parametrize("shared", [False, True])
def test_save_on_each_node_gives_every_machine_a_whole_checkpoint(tmp_path, shared):
    def work():
        folder = tmp_path / str(0 if shared else int(os.environ["RANK"]) // 2)

        def build(seed):
            job = Job(seed, **numbered(folder, 2, save_on_each_node=True))
            job.accelerator.register_for_checkpointing(
                Holder(torch.rand(1 << 21))
            )  # More than the store takes at once.
            return job

        job = build(0)
        for epochs in (1, 2, 3):
            job.fit(epochs)
            job.accelerator.save_state()
        want = job.fit(4)
        if job.accelerator.is_last_process:
            flip(folder / "checkpoints/checkpoint_2/model.safetensors")
        resumed = build(1)
        with pytest.warns(PacelineWarning, match="older checkpoint"):
            path = resumed.accelerator.resume()
        return Path(path).name, resumed.fit(4) == want, sorted(os.listdir(folder / "checkpoints"))

    assert ranks.run(3, work, per_machine=2) == [("checkpoint_1", True, ["checkpoint_1", "checkpoint_2"])] * 3


@pytest.mark.parametrize("blocking", [True, False])
def test_save_by_the_main_process_is_not_taken_for_the_next_one_of_all(tmp_path, blocking):
    def work():
        warnings.filterwarnings("ignore", "The checkpoint holds only the main")
        accelerator = Accelerator(project_dir=tmp_path)
        if accelerator.is_main_process:
            accelerator.save_state(tmp_path / "last/state")
        accelerator.wait_for_everyone()
        accelerator.save_state(tmp_path / "last/state")
        if accelerator.is_main_process:
            accelerator.save_state(tmp_path / "best/state", blocking=blocking)
        saved = accelerator.checkpoint()
        accelerator.end_training()
        paths = tmp_path / "best/state", tmp_path / "last/state", Path(saved)
        return [None in Manifest.read(path / "paceline.json").info["parts"]["process"] for path in paths]

    assert ranks.run(2, work, env={"PACELINE_SAVE_WAIT": 2}) == [[True, False, False]] * 2


def test_hook_that_writes_beside_its_folder_is_told_and_loses_nothing(tmp_path):
    accelerator = Accelerator()
    accelerator.register_save_state_pre_hook(lambda models, weights, folder: Path(f"{folder}-ema").write_text("mine"))
    with pytest.warns(PacelineWarning, match="beside its output_dir"):
        accelerator.save_state(tmp_path)
    assert [path.read_text() for path in tmp_path.glob("*-ema")] == ["mine"]
