"""Empty models, sizes, budgets and device maps, against Accelerate's on generated models."""

import inspect
import logging
import random
import threading
import warnings

import accelerate
import pytest
import torch
from torch import nn

import paceline
from paceline import ConfigurationError, ConfigurationWarning, infer_auto_device_map, init_empty_weights, init_on_device
from paceline.bigmodel import cgroups, device_map


class Block(nn.Module):
    pass


class Other(nn.Module):
    pass


def generated(draw, depth, numbered):
    if depth == 0 or draw.random() < 0.25:
        width = draw.randint(1, 9)
        kind = draw.choice(["linear"] * 4 + ["norm", "relu"])
        if kind == "linear":
            return nn.Linear(width, draw.randint(1, 9), bias=draw.random() < 0.5)
        return nn.BatchNorm1d(width) if kind == "norm" else nn.ReLU()
    module = draw.choice([Block, Other, nn.Module])()
    for index in range(draw.randint(1, 4)):
        module.add_module(str(index) if numbered else f"part{depth}{index}", generated(draw, depth - 1, numbered))
    if draw.random() < 0.25:
        module.scale = nn.Parameter(torch.ones(draw.randint(1, 40)))
    if draw.random() < 0.2:
        module.register_buffer("table", torch.ones(draw.randint(1, 20)), persistent=draw.random() < 0.5)
    return module


def case(seed):
    """At most one tie: with several, Accelerate's own result depends on the hash seed."""
    draw = random.Random(seed)
    model = generated(draw, 3, numbered=draw.random() < 0.5)
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    if len(linears) > 1 and draw.random() < 0.5:
        first, second = draw.sample(linears, 2)
        first.weight = second.weight
    total = sum(tensor.nbytes for tensor in [*model.parameters(), *model.buffers()])
    devices = draw.choice([["cpu"], [0, "cpu"], [0, 1, "cpu"], [0, 1, 2], [1, 2, "cpu"]])
    options = {
        "max_memory": {device: int(total * draw.random() * 0.8) for device in devices},
        "no_split_module_classes": draw.choice([None, ["Block"], ["Block", "Other"]]),
        "dtype": draw.choice([None, None, torch.float16, "float64"]),
        "special_dtypes": {name: torch.int8 for name, _ in model.named_parameters() if draw.random() < 0.1},
    }
    return draw, model, options


def peers(name, *args, **kwargs):
    """Accelerate's answer, or None where it fails, as it does on some ties and some numbers of GPUs."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return getattr(accelerate.utils, name)(*args, **kwargs)
        except (IndexError, KeyError, AttributeError):
            return None


def test_maps_budgets_and_sizes_are_accelerates(caplog):
    caplog.set_level(logging.ERROR)
    compared = 0
    for seed in range(200):
        draw, model, options = case(seed)
        extra = {"clean_result": draw.random() < 0.5, "fallback_allocation": draw.random() < 0.3}
        ours = infer_auto_device_map(model, **options, **extra)
        paceline.check_device_map(model, ours)
        if (theirs := peers("infer_auto_device_map", model, **options, **extra)) is not None:
            compared += 1
            forgotten = device_map.left_out(model, theirs)  # Its own check_device_map refuses such a map.
            assert {key: device for key, device in ours.items() if key not in forgotten} == dict(theirs), seed
        low_zero = draw.random() < 0.4
        balanced = paceline.get_balanced_memory(model, **options, low_zero=low_zero)
        assert peers("get_balanced_memory", model, **options, low_zero=low_zero) in (balanced, None), seed
        for name, args in [
            ("compute_module_sizes", (options["dtype"], options["special_dtypes"])),
            ("calculate_maximum_sizes", ()),
            ("find_tied_parameters", ()),
        ]:
            assert getattr(paceline, name)(model, *args) == getattr(accelerate.utils, name)(model, *args), seed
    assert compared > 165


def test_signatures_are_accelerates():
    def parameters(function):
        return [(parameter.name, parameter.default) for parameter in inspect.signature(function).parameters.values()]

    for ours, theirs in [(paceline.hooks, accelerate.hooks), (paceline.big_modeling, accelerate.big_modeling)]:
        for name in ours.__all__:
            peer = getattr(theirs, name, None) or getattr(accelerate.big_modeling, name)
            assert parameters(getattr(ours, name)) == parameters(peer), name


@pytest.mark.parametrize("size", ["1MiB", "5MB", "1.5GB", "1Gb", "1gb", "1kib", "8KB", "1 GB", "0GB", 0, 12])
def test_sizes_are_read_as_accelerate_reads_them(size):
    assert paceline.convert_file_size_to_int(size) == accelerate.utils.convert_file_size_to_int(size)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_memory": {"cpu": "lots"}}, "'lots' is not a size"),
        ({"max_memory": {"cpu": -1}}, "-1 is not a size"),
        ({"max_memory": {"cuda:0": 1}}, "'cuda:0'.*integer"),
        ({"max_memory": "1GB"}, "Use a dict"),
        ({"max_memory": {"cpu": 10, "disk": 10}}, "No device has room for 0, 1: they take 160 bytes"),
        ({"no_split_module_classes": [nn.Linear]}, "by name"),
        ({"dtype": "float17"}, "dtype='float17'"),
    ],
)
def test_bad_budget_is_named(options, message):
    with pytest.raises(ConfigurationError, match=message):
        infer_auto_device_map(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), **options)


def test_map_is_checked_for_gaps_and_typing_errors():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(11)))
    with pytest.raises(ConfigurationError, match=r"no device for 10\.weight, 10\.bias.*nothing in the model: ten"):
        paceline.check_device_map(model, dict.fromkeys([*map(str, range(10)), "ten"], "cpu"))
    with pytest.warns(ConfigurationWarning, match="nothing in the model: ten"):
        paceline.check_device_map(model, {"": "cpu", "ten": "disk"})


def test_map_that_separates_ties_warns():
    paceline.check_tied_parameters_on_same_device([["a.w", "b.w"]], {"a": "cpu", "b": torch.device("cpu")})
    with pytest.warns(ConfigurationWarning, match=r"'a\.w': 0, 'b\.w': 1"):
        paceline.check_tied_parameters_on_same_device([["a.w", "b.w"]], {"a": 0, "b": 1})


V2 = {"memory.current": 700, "memory.stat": "anon 400\nactive_file 100\ninactive_file 200"}
V1 = {"memory.usage_in_bytes": 700, "memory.stat": "total_active_file 100\ntotal_inactive_file 200"}


@pytest.mark.parametrize(
    ("group", "mount", "folders", "room"),
    [
        ("0::/", "/ {} rw - cgroup2 none rw", {"": V2 | {"memory.max": 1000}}, 600),
        ("0::/", "/ {} rw - cgroup2 none rw", {"": V2 | {"memory.max": "max"}}, float("inf")),
        ("0::/", "/ {} rw - cgroup2 none rw", {"": V2 | {"memory.max": 1000, "memory.high": 300}}, 0),
        (
            "0::/job/step",
            "/ {} rw shared:1 - cgroup2 none rw",
            {"job": V2 | {"memory.max": 900}, "job/step": V2 | {"memory.max": "max"}},
            500,
        ),
        (
            "4:memory:/docker/a\n3:cpu:/",
            "/docker/a {} ro - cgroup none rw,memory",
            {"": V1 | {"memory.limit_in_bytes": 1000}},
            600,
        ),
    ],
)
def test_default_budget_respects_a_containers_limit(tmp_path, monkeypatch, group, mount, folders, room):
    (tmp_path / "cgroup").write_text(group + "\n")
    (tmp_path / "mountinfo").write_text(f"1 0 0:1 / / rw - ext4 disk rw\n2 1 0:2 {mount.format(tmp_path / 'fs')}\n")
    for folder, files in folders.items():
        (tmp_path / "fs" / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / "fs" / folder / name).write_text(f"{text}\n")
    assert cgroups.container_room(tmp_path) == room
    monkeypatch.setattr(cgroups.container_room, "__defaults__", (tmp_path,))
    budget = paceline.get_max_memory()["cpu"]
    assert budget == room or (room == float("inf") and budget > 10**6)


@pytest.mark.parametrize("include_buffers", [False, True])
def test_empty_model_keeps_its_ties_flags_and_classes(include_buffers):
    class Marked(nn.Parameter):
        pass

    with init_empty_weights(include_buffers):
        model = nn.Sequential(nn.Embedding(10**6, 10**3), nn.Linear(1, 1), nn.BatchNorm1d(3), nn.Module(), nn.Module())
        model[1].weight = model[0].weight
        shared = Marked(torch.ones(3), requires_grad=False)
        shared.note = "kept"
        model[3].scale = model[4].scale = shared
    assert paceline.find_tied_parameters(model) == [["0.weight", "1.weight"], ["3.scale", "4.scale"]]
    assert (
        all(parameter.is_meta for parameter in model.parameters()) and model[2].running_mean.is_meta == include_buffers
    )
    assert (type(model[4].scale), model[4].scale.requires_grad, model[4].scale.note) == (Marked, False, "kept")


def test_empty_block_reaches_no_further_than_itself():
    built = []
    with pytest.raises(KeyError), init_empty_weights():
        thread = threading.Thread(target=lambda: built.append(nn.Linear(1, 1)))
        thread.start()
        thread.join()
        with init_on_device("cpu"):
            built.append(nn.Linear(1, 1))
        built.append(nn.Linear(1, 1))
        raise KeyError
    assert [layer.weight.is_meta for layer in [*built, nn.Linear(1, 1)]] == [False, False, True, False]
