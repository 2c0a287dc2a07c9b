"""Small objects to save, and ways to damage what was saved."""

import os

from torch import nn

from paceline import (
    Accelerator,
    ProjectConfiguration,
)


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def holding(state, **settings):
    accelerator, holder = Accelerator(**settings), Holder(state)
    accelerator.register_for_checkpointing(holder)
    return accelerator, holder


def numbered(folder, limit=None, **options):
    return {
        "project_config": ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=limit, **options)
    }


def tied():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False))
    model[1].weight = model[0].weight
    return model


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut(path):
    os.truncate(path, path.stat().st_size // 2)
