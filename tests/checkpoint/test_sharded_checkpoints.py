"""Sharded checkpoints resume bit for bit on their own layout, and load on any other."""

import itertools
import os
import signal

import pytest
import ranks
import torch
from safetensors.torch import load_file
from sharded import Model, Training, weights
from torch.distributed.tensor import DTensor

from paceline import (
    CheckpointError,
    DamagedCheckpointError,
    DistributedDataParallelKwargs,
    PacelineWarning,
    ProjectConfiguration,
    ResumeError,
)
from paceline.cli.main import main
from paceline.storage import local_files

ADAM = {"kind": torch.optim.AdamW, "global_batch_size": 12}


class Average:
    """A registered object that holds shards."""

    def __init__(self, parameter):
        self.parameter, self.value = parameter, torch.zeros_like(parameter)

    def update(self):
        self.value.lerp_(self.parameter.detach(), 0.5)

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value.copy_(state["value"])

    def whole(self):
        return self.value.full_tensor() if isinstance(self.value, DTensor) else self.value


def averaged(training):
    average = Average(training.accelerator.unwrap_model(training.model).blocks[0].up.weight)
    training.accelerator.register_for_checkpointing(average)
    return average


@pytest.mark.parametrize(
    ("size", "layout", "loop"),
    [
        (3, {}, {"weighted": True, "kind": torch.optim.AdamW, "mixed_precision": "fp16"}),
        (3, {"state_dict_type": "FULL_STATE_DICT"}, {"global_batch_size": 12, "kind": torch.optim.RMSprop}),
        (4, (1, 2, 2), {"kind": torch.optim.AdamW}),
    ],
)
def test_resume_after_any_batch_is_bit_identical(tmp_path, size, layout, loop):
    def run(seed, folder=None, save=False):
        training, numbers = Training(layout, seed, length=12, noisy=True, project_dir=folder, **loop), itertools.count()
        accelerator, average = training.accelerator, averaged(training)

        def pause():
            average.update()
            if save:
                accelerator.save_state(tmp_path / str(number := next(numbers)) / "saved", blocking=number % 2 == 0)

        if folder:
            assert accelerator.resume()
        result = training.fit(2, pause), average.whole()
        accelerator.end_training()
        return result

    def work():
        whole = run(0)
        torch.testing.assert_close(run(0, save=True), whole, atol=0, rtol=0)
        for folder in sorted(tmp_path.iterdir()):
            torch.testing.assert_close(run(1, folder), whole, atol=0, rtol=0)

    ranks.run(size, work)
    assert len(list(tmp_path.iterdir())) == 2 * 12 // (2 * (2 if size == 4 else 3))
    assert (tmp_path / "1/saved/model.safetensors").exists() == ("state_dict_type" in layout)


def test_run_moves_from_layout_to_layout_with_its_optimizer(tmp_path, capsys):
    stages = [(2, {}), (3, {}), (3, ()), (4, (1, 2, 2)), (1, ()), (2, (1, 1, 2)), (4, (2, 2, 1)), (1, ())]

    def work(layout):
        unused = [DistributedDataParallelKwargs(find_unused_parameters=True)]
        training = Training(
            layout, int(any(tmp_path.iterdir())), 48, project_dir=tmp_path, kwargs_handlers=unused, **ADAM
        )
        accelerator, average = training.accelerator, averaged(training)
        accelerator.resume()
        start = accelerator.updates

        def pause():
            if accelerator.updates > start:
                average.update()
                accelerator.checkpoint()
                accelerator.end_training()
                raise StopIteration

        with pytest.raises(StopIteration):
            training.fit(2, pause)
        return weights(accelerator, training.model), average.whole()

    plain, wanted = Training(length=48, kind=torch.optim.AdamW), []
    average = Average(plain.model.blocks[0].up.weight)
    plain.fit(
        2,
        lambda: wanted.append(
            ({k: it.clone() for k, it in plain.model.state_dict().items()}, average.update() or average.value.clone())
        ),
    )
    for (size, layout), want in zip(stages, wanted, strict=True):
        torch.testing.assert_close(ranks.run(size, work, layout)[-1], want, atol=1e-5, rtol=1e-5)
        if layout == (1, 2, 2):
            out = tmp_path / "merged"
            assert main(["merge-weights", str(tmp_path), str(out), "--max_shard_size", "400"]) == 0
            merged = {name: it for file in out.glob("*.safetensors") for name, it in load_file(file).items()}
            assert len(list(out.glob("*.safetensors"))) > 1
            torch.testing.assert_close(
                {**merged, "head.weight": merged["tokens.weight"]}, want[0], atol=1e-5, rtol=1e-5
            )
    assert main(["merge-weights", str(tmp_path), str(out), "--model", "1"]) == 2
    assert "has 1 models" in capsys.readouterr().err


def test_no_rank_gathers_or_writes_more_than_its_share_and_replicas_are_stored_once(tmp_path):
    def work():
        training = Training((2, 2, 1), **ADAM)
        training.fit()
        DTensor.full_tensor = DTensor.redistribute = None
        training.accelerator.load_state(training.accelerator.save_state(tmp_path))

    ranks.run(4, work)
    files = [load_file(file) for file in sorted(tmp_path.glob("shards_*"))]
    counts = [sum(it.numel() for name, it in file.items() if name.startswith("unsharded")) for file in files]
    assert len(counts) == 2 and sum(counts) == sum(it.numel() for it in Model().parameters())
    assert max(counts) < 0.6 * sum(counts)


def test_machines_without_a_shared_disk_each_get_every_shard(tmp_path):
    def work(resumes):
        folder = tmp_path / str(int(os.environ["RANK"]) // (1 if resumes else 2))
        training = Training({}, resumes, project_config=ProjectConfiguration(folder, save_on_each_node=True), **ADAM)
        if resumes:
            training.accelerator.resume()
            return weights(training.accelerator, training.model)
        result = training.fit()
        training.accelerator.checkpoint()
        training.accelerator.end_training()
        return result

    saved = ranks.run(3, work, 0, per_machine=2)[0]
    torch.testing.assert_close(ranks.run(2, work, 1, per_machine=1), [saved] * 2, atol=0, rtol=0)


def test_kill_failure_or_damage_on_any_rank_leaves_the_earlier_checkpoint(tmp_path):
    def work(fault):
        training = Training({}, project_dir=tmp_path, **ADAM)
        accelerator = training.accelerator
        if fault == "damaged":
            with pytest.warns(PacelineWarning, match=r"shards_2\.safetensors is changed"):
                accelerator.resume()
            return accelerator.updates
        accelerator.resume()
        start = accelerator.updates
        training.fit(start // 3 + 1)

        def broken(*_):
            os.kill(os.getpid(), signal.SIGKILL) if fault == "killed" else os.stat("/no/such/disk")

        if fault and accelerator.process_index == 1:
            local_files.write = broken
        with pytest.raises(CheckpointError, match="no/such/disk") if fault else torch.no_grad():
            accelerator.checkpoint()
            accelerator.end_training()
        return start

    assert ranks.run(3, work, None) == [0] * 3
    assert ranks.run(3, work, "killed", may_die="all")[1] == -9
    assert ranks.run(3, work, "failed") == ranks.run(3, work, None) == [3] * 3
    file = max(tmp_path.glob("checkpoints/*/shards_2.safetensors"))
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert ranks.run(2, work, "damaged") == [3] * 2
    with pytest.raises(DamagedCheckpointError):
        Training(()).accelerator.load_state(file.parent)


def test_main_process_cannot_save_alone_and_an_open_window_needs_its_layout(tmp_path):
    def work():
        training = Training({})
        accelerator = training.accelerator
        with accelerator.accumulate(training.model):
            accelerator.backward(training.model(*next(iter(training.loader))))
        accelerator.save_state(tmp_path / "open")
        with pytest.raises(ResumeError, match="1 replicated x 2 sharded x 1 tensor-parallel processes"):
            Training(()).accelerator.load_state(tmp_path / "open")
        if accelerator.is_main_process:
            os.environ["PACELINE_SAVE_WAIT"] = "0"
            with pytest.raises(CheckpointError, match="Call it on all of them"):
                accelerator.save_state(tmp_path / "alone")

    ranks.run(2, work)
    assert not (tmp_path / "alone/paceline.json").exists()
