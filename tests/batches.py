"""Datasets for the tests of the fast paths, and a comparison with torch's own loader."""

import random

import numpy as np
import torch
import zoo
from hypothesis import strategies as st
from torch.utils._pytree import tree_flatten

from paceline import Accelerator

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.complex64])
SHAPES = st.lists(st.integers(0, 3), max_size=4)


def described(loader):
    def leaf(it):
        if not isinstance(it, torch.Tensor):
            return it
        return type(it), it.dtype, it.shape, it.is_contiguous(), it.requires_grad, it.to_dense().tolist()

    return [(structure, list(map(leaf, leaves))) for leaves, structure in map(tree_flatten, loader)]


def assert_same(loader):
    assert described(Accelerator().prepare(loader)) == described(loader)


def values(shape, dtype):
    return (torch.rand(shape) * 3).to(dtype)


class Filled:
    def __len__(self):
        return 120

    def __getitem__(self, index):
        return torch.full((20_000,), index), index


class Table:
    scale = 2

    def __init__(self):
        self.columns, self.labels = {"a": torch.arange(12.0), "b": np.arange(12)}, [[1, "x"]] * 12
        self.random, self.transform, self.parts = True, None, [zoo.Augmented()]
        self.switches, self.steps = {random.random: True}, [None]

    def __len__(self):
        return 12


def table(source):
    scope = {"torch": torch, "np": np, "random": random, "rand": torch.rand, "SIZE": 3, "NOISE": [random.random]}
    scope |= {"TRANSFORM": None, "STEPS": []}
    read = eval(f"lambda self, index: {source}", scope)
    return type("Reading", (Table,), {"__getitem__": read, "draw": property(lambda _: random.random())})()
