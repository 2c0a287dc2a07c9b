"""Checkpoints of every form, sound and damaged, and the offload folder."""

import argparse
import json
import os
import re
import shutil
import sys
from pathlib import Path

import accelerate
import pytest
import ranks
import torch
from safetensors.torch import save_file
from torch import nn

import paceline
from paceline import (
    Accelerator,
    CheckpointError,
    ConfigurationError,
    DamagedCheckpointError,
    PacelineWarning,
    ResumeError,
    dispatch_model,
    init_empty_weights,
    load_checkpoint_and_dispatch,
    load_checkpoint_in_model,
    set_module_tensor_to_device,
)
from paceline.cli import estimate

IDS = torch.arange(12).view(2, 6) % 7
MIXED = {"embed": "disk", "blocks.0": "cpu", "blocks.1": "disk", "blocks.2": "disk", "head": "disk", "scale": "disk"}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(width, 2 * width), nn.Linear(2 * width, width), nn.BatchNorm1d(6)
        self.register_buffer("shift", torch.arange(width) / width, persistent=False)
        nn.init.normal_(self.norm.running_mean)

    def forward(self, x):
        return x + self.norm(self.down(self.up(x).relu())) + self.shift.to(x.dtype)


class Net(nn.Module):
    def __init__(self, width=8, tie=True):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(()))
        self.embed, self.blocks = nn.Embedding(7, width), nn.Sequential(*(Block(width) for _ in range(3)))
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


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("shard", ["10GB", "1KB"])
@pytest.mark.parametrize("device_map", [None, {"": "cpu"}, {"": "disk"}, MIXED, "auto"])
def test_every_form_loads_to_the_same_model(tmp_path, safe, shard, device_map):
    reference = saved(tmp_path / "model", safe, shard)
    [named] = [*(tmp_path / "model").glob("*.index.json")] or (tmp_path / "model").glob("[mp]*")
    for checkpoint, buffers in [(tmp_path / "model", False), (str(named), True)]:
        model = load_checkpoint_and_dispatch(
            empty(), checkpoint, device_map, {"cpu": 3000}, ["Block"], tmp_path / "offload", buffers, strict=True
        )
        assert_runs_like(model, reference)
        assert model.head.weight is model.embed.weight
        assert model.blocks[2].up.weight.is_meta == (device_map not in (None, {"": "cpu"}))
        assert model.blocks[2].norm.running_mean.is_meta == (buffers and model.blocks[2].up.weight.is_meta)
    assert not (safe and (tmp_path / "offload").exists()), "safetensors are read where they lie"


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, "float64"])
def test_loading_and_dispatching_apart_with_another_dtype(tmp_path, safe, dtype):
    reference = saved(tmp_path / "model", safe).to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    model = empty()
    load_checkpoint_in_model(model, tmp_path / "model", MIXED, tmp_path / "offload", dtype)
    assert safe == (os.listdir(tmp_path / "offload") == ["index.json"])
    dispatch_model(model, MIXED, offload_dir=tmp_path / "offload")
    for block in model.blocks:
        block.shift = reference.blocks[0].shift
    assert_runs_like(model, reference)
    assert model.blocks[1].norm.num_batches_tracked.dtype == torch.int64


def test_real_model_is_loaded_in_place_with_modules_kept_in_fp32(tmp_path):
    reference, model = saved(tmp_path), Net()
    before = list(model.parameters())
    load_checkpoint_in_model(model, tmp_path)
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    load_checkpoint_in_model(model, tmp_path, {"": "cpu"}, dtype=torch.float16, keep_in_fp32_modules=["norm"])
    assert (model.blocks[0].norm.weight.dtype, model.blocks[0].up.weight.dtype) == (torch.float32, torch.float16)


@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors"])
def test_odd_tensors_are_read_exactly(tmp_path, form):
    base = torch.randn(6, 4)
    state = {"turned": base.T, "part": base[2:, 1::2], "none": torch.ones(0, 3), "flag": torch.tensor(True)}
    state |= {"small": base.to(torch.float8_e4m3fn), "long": torch.arange(2**20 + 3), "half": base.bfloat16()}
    if form == "legacy":
        del state["small"]  # torch cannot read it back.
    file = tmp_path / ("w.safetensors" if form == "safetensors" else "w.bin")
    if form == "safetensors":
        save_file({name: it.contiguous() for name, it in state.items()}, file)
    else:
        torch.save(state, file, _use_new_zipfile_serialization=form == "zip")
    torch.testing.assert_close(paceline.load_state_dict(file), state, rtol=0, atol=0)


def test_links_unaligned_data_and_a_byte_order_mark_change_nothing(tmp_path):
    reference = saved(tmp_path / "blobs", shard="1KB")
    (tmp_path / "snapshot ü").mkdir()
    for file in (tmp_path / "blobs").glob("model*"):
        data = file.read_bytes()
        if file.suffix == ".json":
            file.write_bytes(b"\xef\xbb\xbf" + data)
        else:
            end = 8 + int.from_bytes(data[:8], "little")
            file.write_bytes((end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:])
        (tmp_path / "snapshot ü" / file.name).symlink_to(f"../blobs/{file.name}")
    assert_runs_like(load_checkpoint_and_dispatch(empty(), tmp_path / "snapshot ü", MIXED), reference)


def edit_index(folder, **entries):
    [path] = folder.glob("*.index.json")
    index = json.loads(path.read_text())
    index["weight_map"] |= entries
    path.write_text(json.dumps(index))


def cut(path, keep):
    path.write_bytes(path.read_bytes()[:keep])


DAMAGE = {
    "missing shard": (lambda last: last.unlink(), "LAST"),
    "cut shard": (lambda last: cut(last, -5), "LAST"),
    "cut header": (lambda last: cut(last, 20), "LAST"),
    "empty shard": (lambda last: cut(last, 0), "LAST"),
    "lfs pointer": (lambda last: last.write_text("version https://git-lfs.github.com/spec/v1\n"), "LAST.*git lfs pull"),
    "cut index": (lambda last: cut(next(last.parent.glob("*.index.json")), 50), r"index\.json is not valid JSON"),
    "no index": (lambda last: next(last.parent.glob("*.index.json")).unlink(), "no single index"),
    "wrong shard": (lambda last: edit_index(last.parent, scale=last.name), "LAST holds scale, but it does not"),
    "parent folder": (lambda last: edit_index(last.parent, scale=f"../model/{last.name}"), "outside its folder"),
    "absolute path": (lambda last: edit_index(last.parent, scale=str(last)), "outside its folder"),
}


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named_before_anything_is_loaded(tmp_path, safe, damage):
    saved(tmp_path / "model", safe, "1KB")
    last = max((tmp_path / "model").glob("*-of-*"))
    harm, message = DAMAGE[damage]
    harm(last)
    model = empty()
    with pytest.raises(paceline.PacelineError, match=message.replace("LAST", re.escape(last.name))):
        load_checkpoint_and_dispatch(model, tmp_path / "model", MIXED, offload_folder=tmp_path / "offload")
    assert all(it.is_meta for it in model.parameters()) and not (tmp_path / "offload").exists()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda it: setattr(it.blocks[2], "down", nn.Linear(16, 9)), {}, r"2\.down\.weight.*\(8, 16\) in .*\(9, 16\)"),
        (lambda it: setattr(it, "more", nn.Linear(1, 1)), {}, r"lacks more\.weight, more\.bias"),
        (lambda it: delattr(it, "scale"), {"strict": True}, "has scale, which the model does not"),
        (lambda it: setattr(it.head, "weight", it.embed.weight), {}, r"ties embed\.weight and head\.weight"),
        (lambda it: setattr(it.blocks[0], "shift", torch.ones(8, device="meta")), {}, r"buffers blocks\.0\.shift"),
        (None, {"device_map": {"embed": "cpu", "blocks": "cpu", "scale": "cpu"}}, r"no device for head\.weight"),
        (None, {"device_map": "auto", "max_memory": {"cpu": 300}}, r"blocks\.0\.up\.weight needs 512 bytes.*300"),
        (None, {"device_map": {"": 99}}, "on .*:99, but this machine has"),
        (None, {"device_map": {"": "gpu"}}, "'gpu' is not a device"),
        (None, {"device_map": "best"}, "balanced_low_0"),
    ],
)
def test_model_that_does_not_fit_the_checkpoint_stays_empty(tmp_path, change, options, message):
    saved(tmp_path, tie=False)
    with init_empty_weights():
        model = Net(tie=False)
        if change:
            change(model)
    with pytest.raises((ConfigurationError, ResumeError), match=message):
        load_checkpoint_and_dispatch(model, tmp_path, **{"device_map": {"": "cpu"}} | options)
    assert all(it.is_meta for it in model.parameters())


def test_partial_load_says_what_it_left(tmp_path):
    save_file({"scale": torch.tensor(3.0), "other": torch.ones(1)}, tmp_path / "part.safetensors")
    model = Net()
    with pytest.warns(PacelineWarning, match=r"lacks embed\.weight.*has other"):
        load_checkpoint_in_model(model, tmp_path)
    assert model.scale == 3


def test_bin_file_needs_a_folder_and_holds_only_weights(tmp_path):
    saved(tmp_path, safe=False)
    with pytest.raises(ConfigurationError, match=r"pytorch_model\.bin must be copied.*offload_folder"):
        load_checkpoint_and_dispatch(empty(), tmp_path, MIXED)
    torch.save(Net(), tmp_path / "whole.bin")
    with pytest.raises(CheckpointError, match=r"whole\.bin.*more than weights"):
        load_checkpoint_in_model(empty(), tmp_path / "whole.bin")


def test_budget_counts_a_wider_dtype(tmp_path):
    saved(tmp_path)
    model = load_checkpoint_and_dispatch(empty(), tmp_path, "auto", {"cpu": 5000}, dtype=torch.float64)
    assert 0 < sum(it.nbytes for it in model.parameters() if not it.is_meta) <= 5000 - 1024


def test_files_may_be_deleted_but_not_changed_under_a_model(tmp_path):
    reference = saved(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    first, second = (load_checkpoint_and_dispatch(empty(), tmp_path / it, MIXED) for it in "ab")
    assert_runs_like(second, reference)
    shutil.rmtree(tmp_path / "a")
    assert_runs_like(first, reference)
    cut(tmp_path / "b" / "model.safetensors", 100)
    for gradients in (False, True):
        with torch.set_grad_enabled(gradients), pytest.raises(DamagedCheckpointError, match=r"safetensors.*changed"):
            second(IDS)


def test_offload_folder_is_never_taken_for_another_models(tmp_path):
    first, second = paceline.disk_offload(Net(), tmp_path), Net()
    want = second(IDS)
    torch.testing.assert_close(paceline.disk_offload(second, tmp_path)(IDS), want)
    with pytest.raises(DamagedCheckpointError, match="folder of its own"):
        first(IDS)
    with pytest.raises(ResumeError, match=r"embed\.weight has the shape \(7, 8\)"):
        paceline.disk_offload(empty(width=4), tmp_path)
    cut(tmp_path / "scale.dat", 1)
    with pytest.raises(DamagedCheckpointError, match=r"scale\.dat has 1 bytes"):
        paceline.disk_offload(empty(), tmp_path)


@pytest.mark.parametrize(("writer", "reader"), [(paceline, accelerate), (accelerate, paceline)])
def test_either_library_reads_the_others_offload_folder(tmp_path, writer, reader):
    state = {"a.w": torch.randn(2, 3), "a.half": torch.randn(3).bfloat16(), "count": torch.tensor(5)}
    writer.utils.offload_state_dict(tmp_path, state)
    loader = reader.utils.OffloadedWeightsLoader({"b": torch.ones(1)}, tmp_path)
    torch.testing.assert_close(dict(loader), state | {"b": torch.ones(1)}, rtol=0, atol=0)
    assert torch.equal(reader.utils.PrefixedDataset(loader, "a.")["w"], state["a.w"])


def test_offload_index_stays_inside_its_folder(tmp_path):
    with pytest.raises(CheckpointError, match="outside its folder"):
        paceline.offload_weight(torch.ones(1), "../w", tmp_path / "offload")
    index = paceline.offload_weight(torch.ones(1, 1), "weight", tmp_path, {})
    with pytest.raises(CheckpointError, match="outside its folder"):
        paceline.OffloadedWeightsLoader(None, tmp_path / "offload", {"../weight": index["weight"]})["../weight"]
    model = nn.Linear(1, 1, device="meta")
    paceline.load_offloaded_weights(model, index, tmp_path)
    assert model.weight.tolist() == [[1]]


def test_one_tensor_is_set_with_its_kind_and_dtype():
    model = empty()
    with pytest.raises(ConfigurationError, match=r"head\.weight is on the meta device"):
        set_module_tensor_to_device(model, "head.weight", "cpu")
    with pytest.raises(ConfigurationError, match=r"head\.weight has the shape \(1,\).*\(7, 8\)"):
        set_module_tensor_to_device(model, "head.weight", "cpu", torch.ones(1))
    with pytest.raises(ConfigurationError, match=r"no parameter or buffer named head\.bias"):
        set_module_tensor_to_device(model, "head.bias", "cpu", torch.ones(1))
    set_module_tensor_to_device(model, "scale", "cpu", torch.tensor(2.0, dtype=torch.float64))
    assert (type(model.scale), model.scale.dtype, model.scale.item()) == (nn.Parameter, torch.float32, 2)
    norm = model.blocks[0].norm
    for name in ("running_var", "num_batches_tracked"):
        set_module_tensor_to_device(norm, name, "meta", dtype=torch.float16)
    assert [(it.is_meta, it.dtype) for it in norm.buffers()][1:] == [(True, torch.float16), (True, torch.int64)]


def test_only_the_first_rank_needs_the_file_for_a_broadcast(tmp_path):
    reference = saved(tmp_path)

    def work():
        accelerator, model = Accelerator(), Net()
        with pytest.raises(ConfigurationError, match="nowhere does not exist"):
            load_checkpoint_in_model(model, tmp_path / "nowhere", broadcast_from_rank0=True)
        load_checkpoint_in_model(model, tmp_path if accelerator.is_main_process else "", broadcast_from_rank0=True)
        return model(IDS).tolist()

    for outputs in ranks.run(3, work):
        torch.testing.assert_close(torch.tensor(outputs), reference(IDS))


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_peaks_stay_within_their_bounds(tmp_path):
    def build():
        return nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024)) for _ in range(12)))

    def work():
        with init_empty_weights():
            model, spare = build(), build()
        state = {name: torch.zeros(it.shape) for name, it in model.state_dict().items()}
        save_file(state, tmp_path / "model.safetensors")
        with torch.no_grad():  # Code takes memory too, when it is first used.
            load_checkpoint_and_dispatch(spare, tmp_path, "auto", {"cpu": 24 << 20})(torch.ones(1, 1024))
            start = resident("VmRSS")
            Path("/proc/self/clear_refs").write_text("5")
            load_checkpoint_and_dispatch(model, tmp_path, "auto", {"cpu": 24 << 20})
            loading = resident("VmHWM") - start
            for _ in range(3):
                model(torch.ones(1, 1024))
        return sum(it.nbytes for it in model.parameters() if not it.is_meta), loading, resident("VmHWM") - start

    [(held, loading, running)] = ranks.run(1, work)
    assert 12 << 20 < held < 24 << 20 and loading <= held + (4 << 20) and running <= (24 + 2 * 8) << 20


def estimated(capsys, *arguments):
    parser = argparse.ArgumentParser()
    estimate.add_arguments(parser)
    capsys.readouterr()
    assert estimate.run(parser.parse_args(list(map(str, arguments)))) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("safe", [True, False])
def test_estimate_counts_a_folders_weights_once(tmp_path, capsys, safe):
    model = saved(tmp_path, safe)
    total = sum(it.numel() for it in model.state_dict().values()) - model.head.weight.numel()
    block = sum(it.numel() for it in model.blocks[0].state_dict().values())
    assert json.loads(estimated(capsys, tmp_path, "--json", "--dtypes", "float16", "int8"))["dtypes"] == {
        "float16": {"largest_layer": 2 * block, "total": 2 * total, "training_with_adam": 8 * total},
        "int8": {"largest_layer": block, "total": total, "training_with_adam": None},
    }
    assert re.search(rf"float32 +{block / 256:.2f} KiB +{total / 256:.2f} KiB", estimated(capsys, tmp_path))


def test_estimate_needs_only_a_configuration(tmp_path, capsys):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=32, tie_word_embeddings=True, architectures=["LlamaForCausalLM"], **sizes)
    config.save_pretrained(tmp_path)
    total, (largest, _) = accelerate.utils.calculate_maximum_sizes(LlamaForCausalLM(config))
    found = json.loads(estimated(capsys, tmp_path, "--json"))["dtypes"]["float32"]
    assert (found["total"], found["largest_layer"]) == (total, largest)


def test_estimate_names_what_it_cannot_find(tmp_path, capsys):
    for name, message in [
        (tmp_path / "no", "does not exist"),
        (tmp_path, "holds no"),
        ("no/model", "did not describe"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            estimated(capsys, name)
