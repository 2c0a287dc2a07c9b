"""What release 0.1.0 stored, computed and offered still holds. tests/released.py recorded it, with that release."""

import importlib
import json
import pickle
from pathlib import Path

import pytest
import ranks
import released
import safetensors.torch
import torch

STORED = Path(__file__).parents[1] / "stored" / "0.1.0"


def recorded(name):
    return json.loads((STORED / f"{name}.json").read_text())


def as_json(value):
    return json.loads(json.dumps(value))


@pytest.fixture(scope="module")
def has_the_recorded_kernels():
    return ranks.run(1, released.kernels, env={"ACCELERATE_USE_CPU": 1}) == [recorded("digests")["kernels"]]


@pytest.mark.parametrize(("mode", "size"), released.MODES)
def test_run_gives_the_bits_that_it_gave(mode, size, has_the_recorded_kernels):
    got, want = ranks.run(size, released.trained, mode)[0], recorded("digests")[f"{mode} on {size}"]
    assert got["portable"] == want["portable"]
    if has_the_recorded_kernels:
        assert got["usual"] == want["usual"]


# The release warned that this module's gradients were not averaged, although they were.
FALSELY_WARNED = {"bare copy beside ddp"}


def assert_as_recorded(outcomes, name):
    wanted = recorded("pickles")[name][str(len(outcomes))]
    if name in FALSELY_WARNED:
        wanted = [outcome | {"warns": False} for outcome in wanted]
    assert as_json(outcomes) == wanted


@pytest.mark.parametrize(("name", "size"), [(name, size) for name, row in released.PICKLES.items() for size in row[1]])
def test_pickle_goes_on_as_it_did(name, size, tmp_path):
    data = (STORED / f"{released.file_name(name)}.pickle").read_bytes()
    assert_as_recorded(ranks.run(size, released.use_pickle, name, data, tmp_path), name)


@pytest.mark.parametrize("name", released.PICKLES)
def test_pickle_of_today_goes_on_like_the_stored_one(name, tmp_path_factory):
    made_on, sizes, *_ = released.PICKLES[name]
    data = ranks.run(made_on, released.make_pickle, name, tmp_path_factory.mktemp("made"))[0]
    got = ranks.run(sizes[-1], released.use_pickle, name, data, tmp_path_factory.mktemp("used"))
    assert_as_recorded(got, name)


def keys(node):
    """The keys in a manifest or a stored structure, each with the path to it."""
    if isinstance(node, list):
        return {key for item in node for key in keys(item)}
    if not isinstance(node, dict):
        return set()
    if "is" in node and "pairs" not in node:
        return keys(node.get("items"))
    pairs = node["pairs"] if "is" in node else node.items()
    return {path for key, item in pairs for path in {str(key), *(f"{key}/{inner}" for inner in keys(item))}}


def keys_of_checkpoint(folder):
    found = {f"manifest/{key}" for key in keys(json.loads((folder / "paceline.json").read_text()))}
    for path in folder.glob("*.safetensors"):
        tensors = safetensors.torch.load_file(path)
        structure = json.loads(tensors["__structure__"].numpy().tobytes()) if "__structure__" in tensors else None
        found |= {f"{path.name}/{key}" for key in {*tensors, *keys(structure)}}
    return found


@pytest.mark.parametrize("name", released.CHECKPOINTS)
def test_checkpoint_resumes_as_it_did_and_is_still_written_with_its_keys(name, tmp_path):
    size, stored = released.CHECKPOINTS[name][1], STORED / released.file_name(name)
    assert ranks.run(size, released.resume_checkpoint, name, stored)[0] == recorded("checkpoints")[name]
    ranks.run(size, released.save_checkpoint, name, tmp_path)
    assert keys_of_checkpoint(stored) - keys_of_checkpoint(tmp_path) == set()


def includes(now, then):
    """Whether `now` has all of `then`, with equal values. A later release may add keys."""
    if isinstance(then, dict):
        return all(key in now and includes(now[key], value) for key, value in then.items())
    if isinstance(then, list | tuple):
        return type(now) is type(then) and len(now) == len(then) and all(map(includes, now, then))
    return torch.equal(now, then) if isinstance(then, torch.Tensor) else now == then


@pytest.mark.parametrize("kind", released.LOADER_STATES)
def test_loader_state_resumes_as_it_did_and_is_still_written_alike(kind, monkeypatch):
    stored = pickle.loads((STORED / "loader-states.pickle").read_bytes())[kind]
    assert released.resume_loader(kind, stored) == recorded("loader-states")[kind]
    # What `torch.initial_seed()` says in a worker has been corrected, and is a part of the generator's state.
    monkeypatch.setattr("paceline.core.torch_private.show_initial_seed", lambda seed: None)
    written = released.loader_state(kind)
    if kind == "stateful sampler":  # Inside an epoch its state is now found by replay, and not kept for each batch.
        assert written["position"]["sampler"] is None
        written["position"]["sampler"] = stored["position"]["sampler"]
    assert includes(written, stored)


ONCE_REFUSED = {"compile_regions", "fsdp2_prepare_model", "get_active_deepspeed_plugin", "load_and_quantize_model"}
"""These took any arguments, and raised whatever those were. They work now, with Accelerate's parameters."""


def losses(now, then, name):
    """What a program that used `then` could miss in `now`."""
    if now is None:
        yield f"{name} is gone"
        return
    if name.rpartition(":")[2] in ONCE_REFUSED:
        return
    before, after = then.get("parameters", []), now.get("parameters", [])
    by_position = [parameter for parameter in before if " POSITIONAL_" in parameter]
    added = [parameter for parameter in after if parameter not in before and "VAR_" not in parameter]
    if after[: len(by_position)] != by_position or set(before) - set(after):
        yield f"{name} took {before}, and takes {after}"
    elif "parameters" in then and any(parameter.endswith(" required") for parameter in added):
        yield f"{name} needs {added}"
    for member, description in then.get("members", {}).items():
        yield from losses(now.get("members", {}).get(member), description, f"{name}.{member}")


def test_every_name_is_there_with_its_parameters():
    now = ranks.run(1, released.public_names)[0]
    assert [loss for name, then in recorded("names").items() for loss in losses(now.get(name), then, name)] == []


def test_every_public_function_and_class_is_found_where_a_pickle_names_it():
    def lookup(name):
        module, attribute = name.split(":")
        return getattr(importlib.import_module(module), attribute)

    def moved():
        importlib.import_module("paceline.compat").activate()
        names = {name: then["pickled as"] for name, then in recorded("names").items() if "pickled as" in then}
        assert len(names) > 150
        return [name for name, stored_name in names.items() if lookup(stored_name) is not lookup(name)]

    assert ranks.run(1, moved) == [[]]


def test_every_flag_is_there():
    assert set(recorded("flags")) - set(ranks.run(1, released.flags)[0]) == set()
