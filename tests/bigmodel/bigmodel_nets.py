"""A small model with a tie, buffers and repeated blocks, for the tests of big models."""

from types import SimpleNamespace

import torch
from torch import nn

from paceline import Accelerator, init_empty_weights

IDS = torch.arange(12).view(2, 6) % 7
MIXED = {"embed": "disk", "blocks.0": "cpu", "blocks.1": "disk", "blocks.2": "disk", "head": "disk", "scale": "disk"}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)
        self.norm = nn.BatchNorm1d(6)
        self.register_buffer("shift", torch.arange(width) / width, persistent=False)
        nn.init.normal_(self.norm.running_mean)

    def forward(self, x):
        return x + self.norm(self.down(self.up(x).relu())) + self.shift.to(x.dtype)


class Net(nn.Module):
    def __init__(self, width=8, tie=True):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(()))
        self.embed = nn.Embedding(7, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(3)))
        self.head = nn.Linear(width, 7, bias=False)
        if tie:
            self.head.weight = self.embed.weight
        self.eval()

    def forward(self, ids):
        return self.head(self.blocks(self.embed(ids))) * self.scale


def empty(**options):
    with init_empty_weights():
        return Net(**options)


def saved(folder, safe=True, shard="10GB", **options):
    torch.manual_seed(0)
    model = Net(**options)
    Accelerator().save_model(model, folder, shard, safe)
    return model


def assert_runs_like(model, reference):
    """Three calls, because the first, and those with gradients, take another path."""
    for gradients in (False, False, True):
        with torch.set_grad_enabled(gradients):
            torch.testing.assert_close(model(IDS), reference(IDS))


def cut(path, keep):
    path.write_bytes(path.read_bytes()[:keep])


def offloaded(model):
    return [name for name, parameter in model.named_parameters() if parameter.is_meta]


def hide_disk_reads(monkeypatch):
    """Which path a call takes depends on the process's disk reads. With none, every call but the first is quick."""
    usage = SimpleNamespace(ru_majflt=0, ru_inblock=0)
    monkeypatch.setattr("resource.getrusage", lambda who: usage)
    return usage
