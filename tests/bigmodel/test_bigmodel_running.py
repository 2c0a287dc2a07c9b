"""Offloaded models against the same model in memory: prefetching, changes, copies and gradients."""

import copy
import inspect
import os
import pickle
import re
import threading
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import old_torch
import pytest
import ranks
import safetensors.torch
import torch
from bigmodel_nets import IDS, MIXED, Net, assert_runs_like, empty, hide_disk_reads, offloaded, saved
from torch import nn

import paceline
from paceline import (
    Accelerator,
    ConfigurationError,
    ConfigurationWarning,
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
from paceline.hooks import add_hook_to_module, remove_hook_from_module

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
    return hide_disk_reads(monkeypatch)


@pytest.fixture
def loaded(tmp_path):
    reference = saved(tmp_path)
    return load_checkpoint_and_dispatch(empty(), tmp_path, MIXED), reference


@pytest.fixture(params=WAYS)
def pair(request, tmp_path):
    reference = Net()
    return WAYS[request.param](copy.deepcopy(reference), tmp_path), reference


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


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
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
    for net, x in zip(pair, inputs, strict=True):
        net.blocks(x).square().sum().backward()
    torch.testing.assert_close(inputs[0].grad, inputs[1].grad)
    for name, parameter in model.blocks.named_parameters():
        if not parameter.is_meta:
            torch.testing.assert_close(parameter.grad, reference.blocks.get_parameter(name).grad)


def test_changed_weights_last_reach_their_ties_and_leave_the_files_alone(pair, tmp_path):
    files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert_runs_like(*pair)
    for net in pair:
        with align_module_device(net.embed):
            net.embed.weight.data *= 2
        net.embed.max_norm = 2.0  # Its forward then changes the weight in place.
        with torch.no_grad():
            net(IDS)
            net.train()(IDS)
        net.embed.max_norm = None
        net.eval()
    assert_runs_like(*pair)
    assert pair[0].embed.weight.is_meta and files == {file: file.read_bytes() for file in tmp_path.iterdir()}


def test_dtype_can_be_changed_and_a_real_weight_can_be_given(pair):
    assert_runs_like(*pair)
    for net in pair:
        net.to(torch.float64)
    assert_runs_like(*pair)
    for net in pair:
        paceline.set_module_tensor_to_device(net, "blocks.1.up.bias", "cpu", torch.ones(16))
    assert_runs_like(*pair)


def test_threads_can_share_a_model(pair):
    model, reference = pair
    with ThreadPoolExecutor(3) as pool:
        for outputs in pool.map(lambda index: torch.set_grad_enabled(index % 5 == 0)(model)(IDS), range(30)):
            torch.testing.assert_close(outputs, reference(IDS))
    assert model.blocks[2].up.weight.is_meta


class Reaching(nn.Module):
    """Uses weights without calling their modules. On the meta device these would give uninitialised memory."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 8)
        self.factors = nn.ParameterList([torch.randn(8, 8) for _ in range(2)])
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.recurrent = nn.GRU(8, 8)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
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
    assert all(tensor.is_meta for tensor in [*model.parameters(), *model.recurrent._flat_weights])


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
        fetched = {name: threading.Event() for name in "0123"}
        ahead = []
        for name, following in zip(order, expected, strict=True):
            model[int(name)](torch.ones(2), following.strip())
        if expected.strip():
            assert ahead == [set(order[: index + 2]) for index in range(4)]


def test_files_are_read_ahead_only_while_the_disk_is_in_use(tmp_path, monkeypatch, quiet_disk):
    reference = saved(tmp_path)
    events = []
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


def test_dispatched_model_cannot_be_moved(loaded):
    model, _ = loaded
    for move in (lambda: model.to("cpu"), model.cuda):
        with pytest.raises(RuntimeError, match="cannot move it"):
            move()


def test_moving_a_dispatched_model_without_offloaded_weights_warns():
    model = dispatch_model(Net(), {"": "cpu"}, force_hooks=True)
    with pytest.warns(ConfigurationWarning, match="hooks still send the inputs"):
        model.to("cpu")


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
@pytest.mark.parametrize("how", ["in place", "partly", "to the cpu", "to the disk", "in two steps"])
def test_offloaded_model_loads_another_checkpoint(loaded, tmp_path, suffix, how):
    model, reference = loaded
    assert_runs_like(model, reference)
    was_offloaded = offloaded(model)
    tied = {name for names in paceline.utils.find_tied_parameters(reference) for name in names}
    kept = [name for name in was_offloaded if name not in tied][:1] if how == "partly" else []
    with torch.no_grad():
        for name, parameter in reference.named_parameters():
            parameter.mul_(1 if name in kept else 1.5)
    state = {name: value.clone() for name, value in reference.state_dict().items() if name not in kept}
    file = tmp_path / f"other.{suffix}"
    (torch.save if suffix == "bin" else safetensors.torch.save_file)(state, file)
    if how == "in place":
        paceline.load_checkpoint_and_dispatch(model, file)
    elif how == "partly":
        with pytest.warns(paceline.CheckpointWarning, match="lacks"):
            paceline.load_checkpoint_in_model(model, file)
    elif how == "in two steps":
        paceline.load_checkpoint_in_model(model, file, {"": "disk"}, tmp_path / "again")
        dispatch_model(model, {"": "disk"}, offload_dir=tmp_path / "again")
    else:
        paceline.load_checkpoint_and_dispatch(model, file, {"": how.split()[-1]}, offload_folder=tmp_path / "again")
    assert_runs_like(model, reference)
    assert_runs_like(pickle.loads(pickle.dumps(model)), reference)
    if how in ("in place", "partly"):
        assert offloaded(model) == was_offloaded != []


def test_dispatched_model_can_be_dispatched_again(loaded):
    model, reference = loaded
    assert_runs_like(dispatch_model(model, {"": "cpu"}), reference)
    assert not offloaded(model) and dispatch.why_not_wrappable(model) is None


def test_model_around_an_offloaded_one_cannot_be_wrapped(loaded):
    model, _ = loaded
    assert "offloaded weights (0.scale, 0.embed.weight" in dispatch.why_not_wrappable(nn.ModuleList([model]))


def test_model_on_several_devices_cannot_be_wrapped():
    model = Net()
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
    with pytest.warns(ConfigurationWarning, match="separates tied parameters"):
        assert_runs_like(load_checkpoint_and_dispatch(empty(), tmp_path, {"": "cpu", away: "disk"}), reference)
    assert_runs_like(dispatch_model(copy.deepcopy(reference), {"": "cpu", away: "disk"}), reference)


def test_peft_finds_a_weights_file_through_its_hook(loaded, tmp_path):
    model, _ = loaded
    hook = model.blocks[1].up._hf_hook
    assert hook.original_devices == dict.fromkeys(["weight", "bias"], torch.device("meta"))
    first = next(iter(dict(hook.weights_map.dataset)))
    assert hook.weights_map.dataset.index[first]["safetensors_file"] == str(tmp_path / "model.safetensors")


def test_peft_merges_by_assigning_the_weights_map(loaded):
    model, reference = loaded
    assert_runs_like(model, reference)
    layer = model.blocks[1].up
    hook = layer._hf_hook
    hook.pre_forward(layer)
    for changed in (layer, reference.blocks[1].up):
        changed.weight.data += 1
    hook.weights_map = {name: tensor.to("cpu") for name, tensor in paceline.named_module_tensors(layer)}
    hook.post_forward(layer, torch.tensor([]))
    assert layer.weight.is_meta
    assert_runs_like(model, reference)


def test_peft_gives_a_copied_layer_a_new_hook(loaded):
    model, reference = loaded
    assert_runs_like(model, reference)
    twin = model.blocks[2].down = copy.deepcopy(model.blocks[2].down)
    kind = getattr(hooks, type(twin._hf_hook).__name__)
    arguments = {
        name: value for name, value in vars(twin._hf_hook).items() if name in inspect.signature(kind).parameters
    }
    add_hook_to_module(remove_hook_from_module(twin), kind(**arguments))
    assert_runs_like(model, reference)


def test_old_forward_may_be_assigned(loaded):
    model, reference = loaded
    assert_runs_like(model, reference)
    model.head._old_forward = torch.tanh
    reference.head.forward = torch.tanh
    assert_runs_like(model, reference)


def test_transformers_may_turn_off_the_check_of_the_map(tmp_path, monkeypatch):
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
    for net in (model, pickle.loads(pickle.dumps(model))):
        assert torch.equal(net.generate(IDS, **options), reference.generate(IDS, **options))


def test_documented_example_runs(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs" / "big-models.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert capsys.readouterr().out == re.search(r"```text\n(.*?)```", page, re.DOTALL)[1]


def test_private_names_of_torch():
    module = nn.BatchNorm1d(1)
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    assert torch_private.unsaved_buffers(module) == {"scratch"} and not torch_private.has_forward_pre_hooks(module)
    module.register_forward_pre_hook(print)
    torch_private.replace_tensor_tables(module, lambda table: dict.fromkeys(table, 1))
    torch_private.tensor_table(module, "weight")["weight"] = 2
    assert (module.weight, module.bias, module.scratch, torch_private.has_forward_pre_hooks(module)) == (2, 1, 1, True)
    assert torch_private.write_count(torch.ones(1).add_(1)) == 1


@old_torch.skips("a .bin file is read whole")
def test_torch_notes_where_a_tensor_lies_in_its_file(tmp_path):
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
        for net in (model, model, model, copy.deepcopy(model)):
            torch.testing.assert_close(net(IDS), reference(IDS.cuda()).cpu())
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
        accelerator = paceline.Accelerator()
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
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

    model = build()
    file = folder / "model.safetensors"
    device_map = {"0": "cpu", "1": "disk", "2": "disk"}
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
    for net in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), model):
        net.load_state_dict(other.state_dict(), assign=assign)
        torch.testing.assert_close(net(torch.ones(4)), other(torch.ones(4)))
        assert net[1].weight.is_meta
