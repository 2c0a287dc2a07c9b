"""Preparing a loader, and reading it into lists."""

import dataclasses
import os
import signal
from collections import namedtuple

import torch
import zoo
from torch.utils.data import DataLoader

from paceline import (
    Accelerator,
    DataLoaderConfiguration,
)


def prepare(loader, **config):
    return Accelerator(dataloader_config=DataLoaderConfiguration(**config)).prepare(loader)


def lists(loader):
    return [zoo.as_list(batch) for batch in loader]


def state_after(loader, batches):
    iterator = iter(loader)
    for _ in range(batches):
        next(iterator)
    return loader.state_dict()


Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    values: torch.Tensor
    name: str


class Failing(zoo.Augmented):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def __getitem__(self, index):
        if index == 7:
            if self.error is None:
                os.kill(os.getpid(), signal.SIGKILL)
            raise self.error
        return index


class Doubling(DataLoader):
    def __iter__(self):
        return (batch * 2 for batch in super().__iter__())
