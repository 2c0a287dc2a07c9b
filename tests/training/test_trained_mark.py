"""Whose gradients are averaged when a loop passes `accumulate()` a module without DDP."""

import copy
import pickle

import ranks
import torch
from torch import nn

from paceline import Accelerator


def test_copies_of_a_prepared_module_are_averaged_and_others_of_its_class_are_not():
    def work():
        accelerator = Accelerator()
        bare = accelerator.unwrap_model(accelerator.prepare(nn.Linear(1, 1)))
        modules = {
            "bare": bare,
            "deep copy": copy.deepcopy(bare),
            "pickle": pickle.loads(pickle.dumps(bare)),
            "unprepared": nn.Linear(1, 1),
            "for evaluation": accelerator.prepare_model(copy.deepcopy(bare), evaluation_mode=True),
        }
        for module in modules.values():
            with accelerator.accumulate(module):
                accelerator.backward(module(torch.tensor([3.0 * accelerator.process_index])).sum())
        return {name: module.weight.grad.item() for name, module in modules.items()}

    for rank, gradients in enumerate(ranks.run(3, work)):
        assert gradients == {"bare": 3, "deep copy": 3, "pickle": 3, "unprepared": 3 * rank, "for evaluation": 3 * rank}
