"""What a load accepts, and what it refuses."""

import warnings

import numpy as np
import pytest
import ranks
import torch
import zoo
from loops import Job, digest
from saving import Holder, tied
from torch import nn
from torch.utils.data import DataLoader

from paceline import (
    Accelerator,
    PacelineWarning,
    ResumeError,
)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: [nn.Linear(2, 3)], r"shape \(2, 2\), but has \(3, 2\)"),
        (lambda model: [nn.Linear(2, 2, bias=False)], "has bias besides"),
        (lambda model: [model, nn.Linear(2, 2)], "1 models, but this run has 2"),
        (lambda model: [model, torch.optim.SGD(model.parameters())], "saved as Adam, but is SGD"),
        (lambda model: [model, torch.optim.Adam([model.weight])], r"groups of \[2\] parameters, but has \[1\]"),
    ],
)
def test_objects_that_do_not_fit_are_refused_before_any_changes(tmp_path, change, message):
    saving, loading, model = Accelerator(), Accelerator(), nn.Linear(2, 2)
    saving.prepare(model, torch.optim.Adam(model.parameters()))
    saving.save_state(tmp_path)
    objects = change(nn.Linear(2, 2))
    loading.prepare(*objects)
    before = digest(objects[0])
    with pytest.raises(ResumeError, match=message):
        loading.load_state(tmp_path)
    assert digest(objects[0]) == before


def test_evaluation_script_loads_the_model_alone_but_resume_wants_everything(tmp_path):
    job = Job()
    job.accelerator.save_state(tmp_path)
    accelerator = Accelerator(project_dir=tmp_path)
    model = accelerator.prepare(Job(seed=1).model)
    with pytest.raises(ResumeError, match="1 optimizers, but this run has 0"):
        accelerator.resume()
    accelerator.load_state(tmp_path)
    assert digest(model) == digest(job.model)
    with pytest.warns(PacelineWarning, match="prepared after load_state"):
        accelerator.prepare(torch.optim.SGD(model.parameters()))


def test_loader_that_is_prepared_after_resume_gets_its_position(tmp_path):
    accelerator = Accelerator()
    loader = accelerator.prepare(DataLoader(range(5)))
    list(zip(range(2), loader, strict=False))
    accelerator.save_state(tmp_path)
    accelerator = Accelerator(project_dir=tmp_path)
    accelerator.resume()
    assert zoo.ids(accelerator.prepare(DataLoader(range(5)))) == [2, 3, 4]


@pytest.mark.parametrize("safe", [True, False])
def test_directory_that_accelerate_wrote_loads_and_says_what_it_lacks(tmp_path, safe):
    def script(library):
        accelerator, model, holder = library.Accelerator(), tied(), Holder({"count": np.int64(0)})
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        accelerator.register_for_checkpointing(holder)

        def train():
            for _ in range(3):
                accelerator.backward(model(torch.randint(7, (4,))).square().mean() * zoo.noise())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                holder.state["count"] += 1
            return digest(model), holder.state["count"]

        return accelerator, train

    def peer():
        import accelerate

        warnings.simplefilter("ignore")
        accelerator, train = script(accelerate)
        train()
        accelerator.save_state(tmp_path, safe_serialization=safe)
        return train()

    import paceline

    (want,), (accelerator, train) = ranks.run(1, peer), script(paceline)
    with pytest.warns(PacelineWarning, match="written by Accelerate.*no checksums"):
        accelerator.load_state(tmp_path)
    assert train() == want
    with pytest.raises(ResumeError, match="written by Accelerate"):
        Accelerator(project_dir=tmp_path).resume()


def test_objects_in_another_order_or_of_another_kind_are_refused(tmp_path):
    class Other(Holder):
        pass

    def build(kinds, schedule):
        accelerator, optimizer = Accelerator(), torch.optim.SGD(nn.Linear(1, 1).parameters())
        accelerator.prepare(optimizer, schedule(optimizer, 5))
        accelerator.register_for_checkpointing(*(kind() for kind in kinds))
        return accelerator

    schedules = torch.optim.lr_scheduler
    build([Holder, Other], schedules.StepLR).save_state(tmp_path)
    with pytest.raises(ResumeError, match="same order"):
        build([Other, Holder], schedules.StepLR).load_state(tmp_path)
    with pytest.raises(ResumeError, match="saved as StepLR, but is CosineAnnealingLR"):
        build([Holder, Other], schedules.CosineAnnealingLR).load_state(tmp_path)
