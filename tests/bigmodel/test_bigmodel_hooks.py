"""Hooks that users write, add, chain, copy and remove."""

import copy
import pickle

import pytest
import torch
from bigmodel_nets import MIXED, Net, assert_runs_like, hide_disk_reads
from torch import nn

import paceline
from paceline import (
    Accelerator,
    hooks,
)
from paceline.hooks import AlignDevicesHook, ModelHook, add_hook_to_module, remove_hook_from_module


@pytest.fixture(autouse=True)
def quiet_disk(monkeypatch):
    return hide_disk_reads(monkeypatch)


def test_inputs_follow_the_weights_except_skipped_keys():
    class Seeing(nn.Linear):
        def forward(self, x, pairs, cache):
            return [tensor.device.type for tensor in (self.weight, x, pairs["a"][0], cache)]

    arguments = {"pairs": {"a": [torch.ones(1)]}, "cache": torch.ones(1)}
    model = add_hook_to_module(Seeing(1, 1), AlignDevicesHook("meta", skip_keys="cache"))
    assert model(torch.ones(1), **arguments) == ["meta", "meta", "meta", "cpu"]


def test_container_in_which_nothing_moves_is_not_copied():
    arguments = {"pairs": {"a": [torch.ones(1)]}, "cache": torch.ones(1)}
    model = add_hook_to_module(nn.Identity(), AlignDevicesHook("cpu", io_same_device=True))
    assert model(arguments) is arguments, "the callee may be meant to fill it"


def test_call_offloads_the_previous_model_of_a_chain():
    first, first_hook = paceline.cpu_offload_with_hook(nn.Linear(1, 1), "cpu")
    second, second_hook = paceline.cpu_offload_with_hook(nn.Linear(1, 1), "meta", first_hook)
    calls = []
    first_hook.hook.init_hook = calls.append
    assert second.weight.is_cpu and second(torch.ones(1)).is_meta and second.weight.is_meta and calls == [first]
    second_hook.remove()
    assert not hasattr(second, "_hf_hook")


class Adding(ModelHook):
    def pre_forward(self, module, x):
        return (x + 1,), {}


class Doubling(ModelHook):
    no_grad = True

    def post_forward(self, module, output):
        return output * 2


def test_own_hooks_are_chained_and_replaced():
    model = nn.Linear(1, 1)
    plain = copy.deepcopy(model)
    x = torch.ones(1)
    add_hook_to_module(add_hook_to_module(model, Adding()), Doubling(), append=True)
    assert model(x) == plain(x + 1) * 2 and not model(x).requires_grad and len(model._hf_hook.hooks) == 2
    assert add_hook_to_module(model, Adding())(x) == plain(x + 1)


def test_hook_under_mixed_precision_is_removed_and_added_again():
    model = nn.Linear(1, 1)
    plain = copy.deepcopy(model)
    x = torch.ones(1)
    Accelerator(mixed_precision="bf16").prepare(add_hook_to_module(model, Adding()), plain)
    assert remove_hook_from_module(model)(x) == plain(x)
    assert add_hook_to_module(model, Adding())(x) == plain(x + 1)


class Labelled(hooks.CpuOffload):
    def __init__(self, label):
        self.label = label


def test_copy_of_a_hook_keeps_what_users_have_added():
    hook = AlignDevicesHook("cpu", tied_params_map={1: {}})
    hook.note = "kept"
    twin = pickle.loads(pickle.dumps(hook))
    assert (twin.note, twin.execution_device, twin.tied_params_map) == ("kept", "cpu", None)
    assert vars(twin).keys() == vars(hook).keys()


def test_hook_whose_class_sets_other_attributes_is_pickled():
    assert vars(pickle.loads(pickle.dumps(Labelled("kept")))) == {"label": "kept"}


def assert_is_offloaded_and_runs_like(model, reference):
    assert_runs_like(model, reference)
    assert model.blocks[1].up.weight.is_meta and model.head._hf_hook.execution_device == "cpu"


def test_one_hook_offloads_all_inside_its_module():
    reference = Net()
    model = copy.deepcopy(reference)
    add_hook_to_module(model.blocks, AlignDevicesHook("cpu", offload=True, place_submodules=True))
    hooks.attach_execution_device_hook(model, "cpu")
    assert_is_offloaded_and_runs_like(model, reference)


def test_hooks_attach_to_every_module():
    reference = Net()
    model = copy.deepcopy(reference)
    hooks.attach_align_device_hook(model, "cpu", offload=True, offload_buffers=True)
    assert_is_offloaded_and_runs_like(model, reference)


def test_hooks_attach_block_by_block():
    reference = Net()
    model = copy.deepcopy(reference)
    hooks.attach_align_device_hook_on_blocks(model, "cpu", {name: device == "disk" for name, device in MIXED.items()})
    assert_is_offloaded_and_runs_like(model, reference)
    assert [paceline.has_offloaded_params(block.up) for block in model.blocks] == [False, True, True]


def test_layers_are_stored_in_a_small_dtype_except_skipped_ones():
    reference = Net()
    model = copy.deepcopy(reference)
    hooks.attach_layerwise_casting_hooks(model, torch.float16, torch.float32, ("head", r"blocks\.0"))
    for block in reference.blocks[1:]:
        block.up.half().float()
        block.down.half().float()
    assert_runs_like(model, reference)
    assert [block.up.weight.dtype for block in model.blocks] == [torch.float32, torch.float16, torch.float16]
