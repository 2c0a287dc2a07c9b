"""Stand-ins for a module's `forward`."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

from paceline.core.forward import ForwardWrapper


class Doubled(ForwardWrapper):
    def __call__(self, /, *args, **kwargs):
        return 2 * self.__wrapped__(*args, **kwargs)


class Negated(ForwardWrapper):
    def __call__(self, /, *args, **kwargs):
        return -super().__call__(*args, **kwargs)


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.amount = 1

    def forward(self, value, times=1):
        return value + times * self.amount


@pytest.fixture
def module():
    module = Shift()
    Doubled(module).install()
    Negated(module).install()
    return module


def test_wrappers_nest_and_keep_the_signature(module):
    assert module(1, times=2) == -6
    assert inspect.signature(module.forward) == inspect.signature(Shift().forward)


def test_only_the_outermost_wrapper_is_found(module):
    assert Negated.of(module) is module.forward
    assert Doubled.of(module) is None


def test_uninstalling_gives_back_the_forward_from_before(module):
    Negated.of(module).uninstall()
    assert module(1) == 4
    Doubled.of(module).uninstall()
    assert "forward" not in vars(module)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copy_calls_its_own_module_and_keeps_added_attributes(module, clone):
    module.forward.note = "kept"
    twin = clone(module)
    twin.amount = 10
    assert (twin(1), module(1), twin.forward.note) == (-22, -4, "kept")


def test_wrappers_compile_into_one_graph(module):
    assert torch.compile(module, backend="eager", fullgraph=True)(torch.ones(1)).item() == -4
