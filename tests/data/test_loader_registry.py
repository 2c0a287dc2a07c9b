"""Planning, applying and undoing the restore of an accelerator's loaders."""

import itertools

import pytest
import torch
import zoo
from torch.utils.data import DataLoader
from zoo import N, as_list

from paceline import DataLoaderConfiguration, GradientAccumulationPlugin, ResumeError
from paceline.data.loader_options import LoaderOptions
from paceline.data.registry import Loaders
from paceline.distributed.process import Runtime
from paceline.distributed.topology import flat
from paceline.loop.state import Loop


def registry_of(*originals, seed=0, **options):
    loop = Loop(GradientAccumulationPlugin())
    registry = Loaders(loop, flat(Runtime(cpu=True)))
    options = LoaderOptions(DataLoaderConfiguration(data_seed=seed), **options)
    return loop, registry, [registry.prepare(original, options, False, ()) for original in originals]


def saved_in_second_epoch(*originals):
    _, registry, loaders = registry_of(*originals, seed=1)
    iterators = []
    for loader in loaders:
        list(loader)
        iterators.append(iter(loader))
        list(itertools.islice(iterators[-1], 2))
    return [registry.state()]


@pytest.mark.parametrize("epochs_done", [0, 2])
@pytest.mark.parametrize("kind", [kind for kind in zoo.KINDS if kind != "numpy sampler"])  # That one has no seed.
def test_undoing_a_refused_restore_leaves_the_batches_of_a_run_that_never_tried(kind, epochs_done):
    saved = saved_in_second_epoch(zoo.KINDS[kind](0, 1), DataLoader(range(N), 3, sampler=list(range(N))))

    def batches(tries):
        torch.manual_seed(0)  # torchdata's sampler draws its seed when it is built.
        _, registry, loaders = registry_of(zoo.KINDS[kind](0, 1), DataLoader(range(N), 3, sampler=range(N)[::-1]))
        for loader in loaders * epochs_done:
            list(loader)
        if tries:
            plan = registry.plan_restore(saved, seek=True, restart=False)
            assert plan.may_refuse
            undo = plan.back_up()
            with pytest.raises(ResumeError, match="another order"):
                plan.apply()
            undo()
        return [as_list(batch) for loader in loaders * 2 for batch in loader]

    assert batches(tries=True) == batches(tries=False)


def test_only_applying_makes_a_loader_the_training_one_and_undoing_takes_that_back():
    def originals():
        return DataLoader(range(40), 4), DataLoader(range(20), 2)

    _, registry, loaders = registry_of(*originals(), global_batch_size=8)
    registry.designate_training_loader(loaders[1:])
    saved = [registry.state()]
    loop, registry, loaders = registry_of(*originals(), global_batch_size=8)
    before = registry.state()
    plan = registry.plan_restore(saved, seek=True, restart=False)
    assert (loop.num_steps, registry.state(), plan.may_refuse) == (2, before, False)
    undo = plan.back_up()
    plan.apply()
    assert (loop.num_steps, [registry.state()]) == (4, saved)
    undo()
    assert (loop.num_steps, registry.state()) == (2, before)


def test_plan_hands_its_warnings_to_the_caller():
    saved = saved_in_second_epoch(DataLoader(range(9)))
    _, registry, _loaders = registry_of(DataLoader(range(9)), DataLoader(range(5)))
    plan = registry.plan_restore(saved, seek=True, restart=False)
    assert plan.warnings == ["The checkpoint has 1 loaders and this run has 2. The rest start afresh."]
    assert plan.states[0].position.samples == 2
