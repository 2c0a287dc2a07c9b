"""Offloaded models against the same model in memory: hooks, prefetching, changes, copies and gradients."""

import copy
import inspect
import os
import pickle
import re
import threading
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import ranks
import safetensors.torch
import torch
from test_bigmodel_loading import IDS, MIXED, Net, assert_runs_like, empty, saved
from torch import nn

import paceline
from paceline import (
    Accelerator,
    ConfigurationError,
    PacelineError,
    align_module_device,
    cpu_offload,
    disk_offload,
    dispatch_model,
    hooks,
    load_checkpoint_and_dispatch,
)
from paceline.bigmodel import dispatch, mapped
from paceline.bigmodel.align import get_state_dict_offloaded_model
from paceline.core import torch_private
from paceline.hooks import AlignDevicesHook, ModelHook, add_hook_to_module, remove_hook_from_module

WAYS = {
    "cpu_offload": lambda model, folder: cpu_offload(model),
    "disk_offload": lambda model, folder: disk_offload(model, folder, offload_buffers=True),
    "preloaded": lambda model, folder: disk_offload(model, folder, preload_module_classes=["Block"]),
    "dispatched": lambda model, folder: dispatch_model(model, MIXED, offload_dir=folder),
    "loaded": lambda model, folder: (
        Accelerator().save_model(model, folder) or load_checkpoint_and_dispatch(empty(), folder, MIXED, {"cpu": 1000})
    ),
}


@pytest.fixture(autouse=True)
def quiet_disk(monkeypatch):
    """Which path a call takes depends on the process's disk reads. With none, every call but the first is quick."""
    usage = SimpleNamespace(ru_majflt=0, ru_inblock=0)
    monkeypatch.setattr("paceline.bigmodel.prefetch.resource.getrusage", lambda who: usage)
    return usage


@pytest.fixture(params=WAYS)
def pair(request, tmp_path):
    reference = Net()
    return WAYS[request.param](copy.deepcopy(reference), tmp_path), reference


def offloaded(model):
    return [name for name, it in model.named_parameters() if it.is_meta]


def test_weights_are_away_between_calls_and_after_an_error(pair):
    model, reference = pair
    before = offloaded(model)
    assert {"scale", "embed.weight", "blocks.2.up.weight"} <= set(before) and model.head.weight is model.embed.weight
    assert_runs_like(model, reference)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode(), pytest.raises(RuntimeError, match="running_mean"):
            model(IDS[:, :3])
        assert offloaded(model) == before
    assert_runs_like(model, reference)
    torch.testing.assert_close(get_state_dict_offloaded_model(model), reference.state_dict(), rtol=0, atol=0)
    assert inspect.signature(model.forward) == inspect.signature(reference.forward)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_copy_runs_by_itself(pair, clone):
    model, reference = pair
    assert_runs_like(model, reference)
    twin = clone(model)
    assert offloaded(twin) == offloaded(model) and twin.head.weight is twin.embed.weight
    with align_module_device(model):
        model.scale.data += 1
    remove_hook_from_module(model, recurse=True)
    assert_runs_like(twin, reference)


def test_backward_refuses_to_lose_gradients_and_is_exact_once_they_are_frozen(pair):
    model, reference = pair
    with pytest.raises(PacelineError, match=r"is offloaded and requires a gradient.*requires_grad_\(False\)"):
        model(IDS).sum().backward()
    model.zero_grad()
    for parameter in model.parameters():
        parameter.requires_grad_(not parameter.is_meta)
    inputs = [torch.ones(2, 6, 8, requires_grad=True) for _ in range(2)]
    for it, x in zip(pair, inputs, strict=True):
        it.blocks(x).square().sum().backward()
    torch.testing.assert_close(inputs[0].grad, inputs[1].grad)
    for name, parameter in model.blocks.named_parameters():
        if not parameter.is_meta:
            torch.testing.assert_close(parameter.grad, reference.blocks.get_parameter(name).grad)


def test_changed_weights_last_reach_their_ties_and_leave_the_files_alone(pair, tmp_path):
    files = {it: it.read_bytes() for it in tmp_path.iterdir()}
    assert_runs_like(*pair)
    for it in pair:
        with align_module_device(it.embed):
            it.embed.weight.data *= 2
        it.embed.max_norm = 2.0  # Its forward then changes the weight in place.
        with torch.no_grad():
            it(IDS)
            it.train()(IDS)
        it.embed.max_norm = None
        it.eval()
    assert_runs_like(*pair)
    assert pair[0].embed.weight.is_meta and files == {it: it.read_bytes() for it in tmp_path.iterdir()}


def test_dtype_can_be_changed_and_a_real_weight_can_be_given(pair):
    assert_runs_like(*pair)
    for it in pair:
        it.to(torch.float64)
    assert_runs_like(*pair)
    for it in pair:
        paceline.set_module_tensor_to_device(it, "blocks.1.up.bias", "cpu", torch.ones(16))
    assert_runs_like(*pair)


def test_threads_can_share_a_model(pair):
    model, reference = pair
    with ThreadPoolExecutor(3) as pool:
        for outputs in pool.map(lambda at: torch.set_grad_enabled(at % 5 == 0)(model)(IDS), range(30)):
            torch.testing.assert_close(outputs, reference(IDS))
    assert model.blocks[2].up.weight.is_meta


class Reaching(nn.Module):
    """Uses weights without calling their modules. On the meta device these would give uninitialised memory."""

    def __init__(self):
        super().__init__()
        self.table, self.factors = nn.Embedding(7, 8), nn.ParameterList([torch.randn(8, 8) for _ in range(2)])
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.recurrent, self.normed = nn.GRU(8, 8), nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
        self.pruned = nn.utils.spectral_norm(nn.Linear(8, 8, bias=False))
        self.again = self.normed
        self.eval()

    def forward(self, ids):
        x = self.again(self.normed(self.recurrent(self.layer(self.table(ids)))[0]))
        for factor in self.factors:
            x = x @ factor
        return self.pruned(x) @ self.table.weight.T


@pytest.mark.parametrize("way", ["cpu_offload", "disk_offload"])
def test_weights_that_are_read_without_a_call_are_fetched(tmp_path, way):
    reference = Reaching()
    model = WAYS[way](copy.deepcopy(reference), tmp_path)
    assert_runs_like(model, reference)
    torch.testing.assert_close(model.pruned(torch.ones(8)), reference.pruned(torch.ones(8)))
    assert all(it.is_meta for it in [*model.parameters(), *model.recurrent._flat_weights])


def test_next_block_is_fetched_while_this_one_computes_in_the_order_last_seen():
    class Recording(UserDict):
        def __getitem__(self, name):
            fetched[name[0]].set()
            return super().__getitem__(name)

    class Waiting(nn.Linear):
        def forward(self, x, following):
            if following:
                assert fetched[following].wait(20)
            ahead.append({name for name, event in fetched.items() if event.is_set()})
            return super().forward(x)

    model = nn.ModuleList(Waiting(2, 2, bias=False) for _ in range(4))
    cpu_offload(model, state_dict=Recording(model.state_dict()))
    for order, expected in [("0123", "123 "), ("0321", "    "), ("0321", "321 ")]:
        fetched, ahead = {name: threading.Event() for name in "0123"}, []
        for name, following in zip(order, expected, strict=True):
            model[int(name)](torch.ones(2), following.strip())
        if expected.strip():
            assert ahead == [set(order[: at + 2]) for at in range(4)]


def test_files_are_read_ahead_only_while_the_disk_is_in_use(tmp_path, monkeypatch, quiet_disk):
    reference, events = saved(tmp_path), []
    model = load_checkpoint_and_dispatch(empty(), tmp_path, {"": "disk"})
    monkeypatch.setattr(mapped, "touch", lambda tensor: events.append(threading.current_thread()) or done.set())
    model.blocks[0].register_forward_hook(lambda *_: None if not is_cold or done.wait(20) else 1 / 0)
    for is_cold in (True, None, False, True):
        done = threading.Event()
        events.clear()
        quiet_disk.ru_majflt += bool(is_cold)
        with torch.no_grad():
            torch.testing.assert_close(model(IDS), reference(IDS))
        assert is_cold is None or (bool(events) == is_cold and threading.current_thread() not in events)


@pytest.mark.parametrize("way", ["cpu_offload", "disk_offload", "dispatched"])
def test_removing_hooks_gives_the_plain_model_back(tmp_path, way):
    reference = Net()
    model = WAYS[way](copy.deepcopy(reference), tmp_path)
    assert_runs_like(model, reference)
    hooks.remove_hook_from_submodules(model)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert model.head.weight is model.embed.weight and b"paceline" not in pickle.dumps(model)


def test_dispatched_model_can_be_dispatched_again_but_not_moved_or_wrapped(tmp_path):
    reference = saved(tmp_path)
    model = load_checkpoint_and_dispatch(empty(), tmp_path, MIXED)
    for move in (lambda: model.to("cpu"), model.cuda):
        with pytest.raises(RuntimeError, match="cannot move it"):
            move()
    with pytest.raises(ConfigurationError, match="already has offloaded weights"):
        paceline.load_checkpoint_in_model(model, tmp_path)
    assert "offloaded weights (scale, embed.weight" in dispatch.why_not_wrappable(nn.ModuleList([model])).replace(
        "0.", ""
    )
    assert_runs_like(dispatch_model(model, {"": "cpu"}), reference)
    assert not offloaded(model) and dispatch.why_not_wrappable(model) is None
    model.hf_device_map = {"embed": 0, "blocks": "cuda:1"}
    assert "spread over the devices" in dispatch.why_not_wrappable(model)


def test_dispatch_names_what_it_lacks_and_changes_nothing():
    model = Net()
    with pytest.raises(ConfigurationError, match=r"scale, embed\.weight.*Pass offload_dir"):
        dispatch_model(model, MIXED)
    assert not offloaded(model) and not hasattr(model, "_hf_hook")
    with pytest.raises(ConfigurationError, match=r"no value for scale, embed\.weight"):
        dispatch_model(empty(), MIXED)


@pytest.mark.parametrize("away", ["embed", "head"])
def test_tie_may_be_split_between_memory_and_disk(tmp_path, away):
    reference = saved(tmp_path)
    with pytest.warns(paceline.PacelineWarning, match="separates tied parameters"):
        assert_runs_like(load_checkpoint_and_dispatch(empty(), tmp_path, {"": "cpu", away: "disk"}), reference)
    assert_runs_like(dispatch_model(copy.deepcopy(reference), {"": "cpu", away: "disk"}), reference)


def test_inputs_follow_the_weights_except_skipped_keys():
    class Seeing(nn.Linear):
        def forward(self, x, pairs, cache):
            return [it.device.type for it in (self.weight, x, pairs["a"][0], cache)]

    arguments = {"pairs": {"a": [torch.ones(1)]}, "cache": torch.ones(1)}
    model = add_hook_to_module(Seeing(1, 1), AlignDevicesHook("meta", skip_keys="cache"))
    assert model(torch.ones(1), **arguments) == ["meta", "meta", "meta", "cpu"]
    model = add_hook_to_module(nn.Identity(), AlignDevicesHook("cpu", io_same_device=True))
    assert model(arguments) is arguments, "a container that the callee may fill is not copied"
    first, first_hook = paceline.cpu_offload_with_hook(nn.Linear(1, 1), "cpu")
    second, second_hook = paceline.cpu_offload_with_hook(nn.Linear(1, 1), "meta", first_hook)
    calls = []
    first_hook.hook.init_hook = calls.append
    assert second.weight.is_cpu and second(torch.ones(1)).is_meta and second.weight.is_meta and calls == [first]
    second_hook.remove()
    assert not hasattr(second, "_hf_hook")


def test_own_hooks_are_chained_replaced_and_removed_around_mixed_precision():
    class Adding(ModelHook):
        def pre_forward(self, module, x):
            return (x + 1,), {}

    class Doubling(ModelHook):
        no_grad = True

        def post_forward(self, module, output):
            return output * 2

    model, x = nn.Linear(1, 1), torch.ones(1)
    plain = copy.deepcopy(model)
    add_hook_to_module(add_hook_to_module(model, Adding()), Doubling(), append=True)
    assert model(x) == plain(x + 1) * 2 and not model(x).requires_grad and len(model._hf_hook.hooks) == 2
    assert add_hook_to_module(model, Adding())(x) == plain(x + 1)
    Accelerator(mixed_precision="bf16").prepare(model, plain)
    assert remove_hook_from_module(model)(x) == plain(x)
    assert add_hook_to_module(model, Adding())(x) == plain(x + 1)


def test_hooks_attach_by_hand():
    reference = Net()
    single, whole, blocks, cast = (copy.deepcopy(reference) for _ in range(4))
    add_hook_to_module(single.blocks, AlignDevicesHook("cpu", offload=True, place_submodules=True))
    hooks.attach_execution_device_hook(single, "cpu")
    hooks.attach_align_device_hook(whole, "cpu", offload=True, offload_buffers=True)
    hooks.attach_align_device_hook_on_blocks(blocks, "cpu", {name: it == "disk" for name, it in MIXED.items()})
    for model in (single, whole, blocks):
        assert_runs_like(model, reference)
        assert model.blocks[1].up.weight.is_meta and model.head._hf_hook.execution_device == "cpu"
    assert [paceline.has_offloaded_params(it.up) for it in blocks.blocks] == [False, True, True]
    hooks.attach_layerwise_casting_hooks(cast, torch.float16, torch.float32, ("head", r"blocks\.0"))
    for block in reference.blocks[1:]:
        block.up.half().float(), block.down.half().float()
    assert_runs_like(cast, reference)
    assert [it.up.weight.dtype for it in cast.blocks] == [torch.float32, torch.float16, torch.float16]


def test_what_transformers_and_peft_do_to_hooks(tmp_path, monkeypatch):
    reference = saved(tmp_path)
    model = load_checkpoint_and_dispatch(empty(), tmp_path, MIXED)
    assert_runs_like(model, reference)
    layer, hook = model.blocks[1].up, model.blocks[1].up._hf_hook
    assert hook.original_devices == dict.fromkeys(["weight", "bias"], torch.device("meta"))
    first = next(iter(dict(hook.weights_map.dataset)))
    assert hook.weights_map.dataset.index[first]["safetensors_file"] == str(tmp_path / "model.safetensors")
    hook.pre_forward(layer)  # A merge.
    for it in (layer, reference.blocks[1].up):
        it.weight.data += 1
    hook.weights_map = {name: it.to("cpu") for name, it in paceline.named_module_tensors(layer)}
    hook.post_forward(layer, torch.tensor([]))
    assert layer.weight.is_meta
    assert_runs_like(model, reference)

    twin = model.blocks[2].down = copy.deepcopy(model.blocks[2].down)  # A copy with a new hook.
    kind = getattr(hooks, type(twin._hf_hook).__name__)
    again = kind(**{key: it for key, it in vars(twin._hf_hook).items() if key in inspect.signature(kind).parameters})
    add_hook_to_module(remove_hook_from_module(twin), again)
    for it, name in [(model, "_old_forward"), (reference, "forward")]:
        setattr(it.head, name, torch.tanh)
    assert_runs_like(model, reference)

    monkeypatch.setattr(dispatch, "check_device_map", lambda *args: None)
    assert offloaded(dispatch_model(Net(tie=False), {"head": "disk"}, offload_dir=tmp_path)) == ["head.weight"]


def test_language_model_generates_the_same_tokens(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    reference = LlamaForCausalLM(LlamaConfig(vocab_size=32, tie_word_embeddings=True, eos_token_id=None, **sizes))
    reference.save_pretrained(tmp_path, max_shard_size="10KB")
    with paceline.init_empty_weights():
        model = LlamaForCausalLM(reference.config)
    assert paceline.check_tied_parameters_in_config(model) and not paceline.check_tied_parameters_in_config(Net())
    load_checkpoint_and_dispatch(model, tmp_path, {"": "disk"}, strict=True)
    options = {"attention_mask": torch.ones_like(IDS), "max_new_tokens": 5, "do_sample": False}
    for it in (model, pickle.loads(pickle.dumps(model))):
        assert torch.equal(it.generate(IDS, **options), reference.generate(IDS, **options))


def test_documented_example_runs(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs" / "big-models.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert capsys.readouterr().out == re.search(r"```text\n(.*?)```", page, re.DOTALL)[1]


def test_private_names_of_torch(tmp_path):
    module = nn.BatchNorm1d(1)
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    assert torch_private.unsaved_buffers(module) == {"scratch"} and not torch_private.has_forward_pre_hooks(module)
    module.register_forward_pre_hook(print)
    torch_private.replace_tensor_tables(module, lambda table: dict.fromkeys(table, 1))
    torch_private.tensor_table(module, "weight")["weight"] = 2
    assert (module.weight, module.bias, module.scratch, torch_private.has_forward_pre_hooks(module)) == (2, 1, 1, True)
    assert torch_private.write_count(torch.ones(1).add_(1)) == 1
    torch.save(torch.tensor(list(b"marker"), dtype=torch.uint8), tmp_path / "file")
    found = torch_private.offset_in_file(torch.load(tmp_path / "file", map_location="meta"))
    assert found == (tmp_path / "file").read_bytes().index(b"marker")


@pytest.mark.gpu
@pytest.mark.parametrize("rest", ["cpu", "disk"])
def test_gpu_runs_offloaded_blocks_through_a_side_stream(tmp_path, rest):
    reference = saved(tmp_path, width=512).cuda()
    last = torch.cuda.device_count() - 1
    device_map = {"": rest, "embed": 0, "head": 0, "blocks.0": last}
    model = load_checkpoint_and_dispatch(empty(width=512), tmp_path, device_map)
    with torch.no_grad():
        for it in (model, model, model, copy.deepcopy(model)):
            torch.testing.assert_close(it(IDS), reference(IDS.cuda()).cpu())
    assert model.blocks[1].up.weight.is_meta and model.head.weight is model.embed.weight
    assert model.blocks[1].up._hf_hook._prefetcher._streams


@pytest.mark.gpu
def test_gpu_holds_one_model_of_a_chain():
    first, hook = paceline.cpu_offload_with_hook(nn.Linear(1, 1), 0)
    second, _ = paceline.cpu_offload_with_hook(nn.Linear(1, 1), 0, hook)
    assert second(first(torch.ones(1))).is_cuda and first.weight.is_cpu and second.weight.is_cuda
    with align_module_device(first, 0):
        assert first.weight.is_cuda
    assert first.weight.is_cpu and paceline.get_max_memory()[0] > 0


def test_prepare_refuses_to_wrap_an_offloaded_model_and_saves_its_real_weights(tmp_path):
    def work():
        torch.manual_seed(0)
        accelerator, model = paceline.Accelerator(), torch.nn.Sequential(torch.nn.Linear(2, 2))
        want = copy.deepcopy(model.state_dict())
        paceline.disk_offload(model, tmp_path / str(accelerator.process_index))
        assert accelerator.verify_device_map(model)
        with pytest.raises(paceline.ConfigurationError, match="has offloaded weights"):
            accelerator.prepare(model)
        assert accelerator.prepare_model(model, evaluation_mode=True) is model
        torch.testing.assert_close(accelerator.get_state_dict(model), want)

    ranks.run(2, work)


def two_layers_on_disk(folder, between=lambda file: None):
    def build():
        return torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3))).requires_grad_(False)

    model, file, device_map = build(), folder / "model.safetensors", {"0": "cpu", "1": "disk", "2": "disk"}
    safetensors.torch.save_file(build().state_dict(), file)
    os.utime(file, (1, 1))
    paceline.load_checkpoint_in_model(model, file, device_map, offload_folder=folder / "offload")
    between(file)
    return paceline.dispatch_model(model, device_map, offload_dir=folder / "offload"), build()


def test_checkpoint_that_is_written_again_before_dispatch_is_refused(tmp_path):
    with pytest.raises(paceline.DamagedCheckpointError, match=r"model\.safetensors.*has changed"):
        two_layers_on_disk(tmp_path, lambda file: file.write_bytes(file.read_bytes()))[0](torch.ones(4))


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_reaches_offloaded_weights(tmp_path, assign):
    model, other = two_layers_on_disk(tmp_path)
    for loaded in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), model):
        loaded.load_state_dict(other.state_dict(), assign=assign)
        torch.testing.assert_close(loaded(torch.ones(4)), other(torch.ones(4)))
        assert loaded[1].weight.is_meta
