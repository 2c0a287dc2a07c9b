"""Checkpoints of every form, sound and damaged."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import ranks
import torch
from bigmodel_nets import IDS, MIXED, Net, assert_runs_like, cut, empty, saved
from safetensors.torch import save_file
from torch import nn

import paceline
from paceline import (
    Accelerator,
    CheckpointError,
    CheckpointWarning,
    ConfigurationError,
    DamagedCheckpointError,
    ResumeError,
    dispatch_model,
    init_empty_weights,
    load_checkpoint_and_dispatch,
    load_checkpoint_in_model,
    set_module_tensor_to_device,
)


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


def test_real_model_is_loaded_in_place(tmp_path):
    reference = saved(tmp_path)
    model = Net()
    before = list(model.parameters())
    load_checkpoint_in_model(model, tmp_path)
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_named_modules_are_kept_in_fp32(tmp_path):
    saved(tmp_path)
    model = Net()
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
        save_file({name: tensor.contiguous() for name, tensor in state.items()}, file)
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
    assert all(parameter.is_meta for parameter in model.parameters()) and not (tmp_path / "offload").exists()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (
            lambda model: setattr(model.blocks[2], "down", nn.Linear(16, 9)),
            {},
            r"2\.down\.weight.*\(8, 16\) in .*\(9, 16\)",
        ),
        (lambda model: setattr(model, "more", nn.Linear(1, 1)), {}, r"lacks more\.weight, more\.bias"),
        (lambda model: delattr(model, "scale"), {"strict": True}, "has scale, which the model does not"),
        (lambda model: setattr(model.head, "weight", model.embed.weight), {}, r"ties embed\.weight and head\.weight"),
        (
            lambda model: setattr(model.blocks[0], "shift", torch.ones(8, device="meta")),
            {},
            r"buffers blocks\.0\.shift",
        ),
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
    assert all(parameter.is_meta for parameter in model.parameters())


def test_partial_load_says_what_it_left(tmp_path):
    save_file({"scale": torch.tensor(3.0), "other": torch.ones(1)}, tmp_path / "part.safetensors")
    model = Net()
    with pytest.warns(CheckpointWarning, match=r"lacks embed\.weight.*has other"):
        load_checkpoint_in_model(model, tmp_path)
    assert model.scale == 3


def test_bin_file_needs_an_offload_folder(tmp_path):
    saved(tmp_path, safe=False)
    with pytest.raises(ConfigurationError, match=r"pytorch_model\.bin must be copied.*offload_folder"):
        load_checkpoint_and_dispatch(empty(), tmp_path, MIXED)


def test_bin_file_may_hold_only_weights(tmp_path):
    torch.save(Net(), tmp_path / "whole.bin")
    with pytest.raises(CheckpointError, match=r"whole\.bin.*more than weights"):
        load_checkpoint_in_model(empty(), tmp_path / "whole.bin")


def test_budget_counts_a_wider_dtype(tmp_path):
    saved(tmp_path)
    model = load_checkpoint_and_dispatch(empty(), tmp_path, "auto", {"cpu": 5000}, dtype=torch.float64)
    assert 0 < sum(parameter.nbytes for parameter in model.parameters() if not parameter.is_meta) <= 5000 - 1024


def test_files_may_be_deleted_under_a_model(tmp_path):
    reference = saved(tmp_path / "model")
    model = load_checkpoint_and_dispatch(empty(), tmp_path / "model", MIXED)
    shutil.rmtree(tmp_path / "model")
    assert_runs_like(model, reference)


def test_files_may_not_be_changed_under_a_model(tmp_path):
    reference = saved(tmp_path)
    model = load_checkpoint_and_dispatch(empty(), tmp_path, MIXED)
    assert_runs_like(model, reference)
    cut(tmp_path / "model.safetensors", 100)
    for gradients in (False, True):
        with torch.set_grad_enabled(gradients), pytest.raises(DamagedCheckpointError, match=r"safetensors.*changed"):
            model(IDS)


def test_one_tensor_is_not_set_without_a_fitting_value():
    model = empty()
    with pytest.raises(ConfigurationError, match=r"head\.weight is on the meta device"):
        set_module_tensor_to_device(model, "head.weight", "cpu")
    with pytest.raises(ConfigurationError, match=r"head\.weight has the shape \(1,\).*\(7, 8\)"):
        set_module_tensor_to_device(model, "head.weight", "cpu", torch.ones(1))
    with pytest.raises(ConfigurationError, match=r"no parameter or buffer named head\.bias"):
        set_module_tensor_to_device(model, "head.bias", "cpu", torch.ones(1))


def test_one_tensor_is_set_with_its_kind_and_dtype():
    model = empty()
    set_module_tensor_to_device(model, "scale", "cpu", torch.tensor(2.0, dtype=torch.float64))
    assert (type(model.scale), model.scale.dtype, model.scale.item()) == (nn.Parameter, torch.float32, 2)
    norm = model.blocks[0].norm
    for name in ("running_var", "num_batches_tracked"):
        set_module_tensor_to_device(norm, name, "meta", dtype=torch.float16)
    assert [(buffer.is_meta, buffer.dtype) for buffer in norm.buffers()][1:] == [
        (True, torch.float16),
        (True, torch.int64),
    ]


def test_only_the_first_rank_needs_the_file_for_a_broadcast(tmp_path):
    reference = saved(tmp_path)

    def work():
        accelerator = Accelerator()
        model = Net()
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
            model = build()
            spare = build()
        state = {name: torch.zeros(tensor.shape) for name, tensor in model.state_dict().items()}
        save_file(state, tmp_path / "model.safetensors")
        with torch.no_grad():  # Code takes memory too, when it is first used.
            load_checkpoint_and_dispatch(spare, tmp_path, "auto", {"cpu": 24 << 20})(torch.ones(1, 1024))
            start = resident("VmRSS")
            Path("/proc/self/clear_refs").write_text("5")
            load_checkpoint_and_dispatch(model, tmp_path, "auto", {"cpu": 24 << 20})
            loading = resident("VmHWM") - start
            for _ in range(3):
                model(torch.ones(1, 1024))
        return (
            sum(parameter.nbytes for parameter in model.parameters() if not parameter.is_meta),
            loading,
            resident("VmHWM") - start,
        )

    [(held, loading, running)] = ranks.run(1, work)
    assert 12 << 20 < held < 24 << 20 and loading <= held + (4 << 20) and running <= (24 + 2 * 8) << 20
