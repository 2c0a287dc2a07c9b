"""Gradients that take an unusual way to a sharded parameter are those of plain PyTorch, or a warning says otherwise."""

import copy

import old_torch
import pytest
import sharded
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from paceline import Accelerator, TrainingWarning


class Repeating(nn.Module):
    """Runs each layer twice, under reentrant checkpointing."""

    def __init__(self):
        super().__init__()
        self.gain, self.layers = nn.Parameter(torch.ones(5)), nn.ModuleList([nn.Linear(5, 5), nn.Linear(5, 5)])

    def forward(self, hidden):
        hidden = hidden * self.gain
        for layer in [*self.layers] * 2:
            hidden = checkpoint(layer, hidden.tanh(), use_reentrant=True)
        return hidden.square().mean()


def prepared(**settings):
    torch.manual_seed(0)
    plain = Repeating()
    accelerator = Accelerator(**sharded.settings({"transformer_cls_names_to_wrap": "Linear"} | settings))
    return accelerator, accelerator.prepare(copy.deepcopy(plain)), plain, torch.randn(2, 3, 4, 5)


@pytest.mark.parametrize("reshards", [True, False])
@old_torch.skips("FSDP fails on a unit that is checkpointed twice")
def test_unit_that_runs_twice_under_reentrant_checkpointing_gets_both_gradients(reused_ranks, reshards):
    def work():
        accelerator, model, plain, batches = prepared(reshard_after_forward=reshards)
        accelerator.prepare(torch.optim.SGD(model.parameters()))
        for batch in batches:
            plain(batch).backward()
            accelerator.backward(model(batch[accelerator.process_index]))
            got = [parameter.grad.full_tensor() for parameter in model.parameters()]
            torch.testing.assert_close(got, [parameter.grad for parameter in plain.parameters()])

    reused_ranks.run(3, work)


@old_torch.skips("FSDP fails on a unit that is checkpointed twice")
def test_penalty_on_gathered_shards_is_exact_without_weights_and_warns_with_them(reused_ranks):
    def work():
        accelerator, model, plain, (batch, _) = prepared()

        def loss():
            return model(batch[accelerator.process_index]) + model.layers[0].weight.full_tensor().square().sum()

        (plain(batch) + plain.layers[0].weight.square().sum()).backward()
        accelerator.backward(loss())
        torch.testing.assert_close(model.layers[0].weight.grad.full_tensor(), plain.layers[0].weight.grad)
        with pytest.warns(TrainingWarning, match="outside the model's forward pass"):
            accelerator.backward(loss(), weight=1 + accelerator.process_index)

    reused_ranks.run(3, work)
