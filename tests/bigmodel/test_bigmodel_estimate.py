"""`paceline estimate-memory`, from files and from a configuration."""

import argparse
import json
import re

import accelerate
import pytest
import torch
from bigmodel_nets import saved

from paceline import (
    ConfigurationError,
)
from paceline.cli import estimate


def estimated(capsys, *arguments):
    parser = argparse.ArgumentParser()
    estimate.add_arguments(parser)
    capsys.readouterr()
    assert estimate.run(parser.parse_args(list(map(str, arguments)))) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("safe", [True, False])
def test_estimate_counts_a_folders_weights_once(tmp_path, capsys, safe):
    model = saved(tmp_path, safe)
    total = sum(tensor.numel() for tensor in model.state_dict().values()) - model.head.weight.numel()
    block = sum(tensor.numel() for tensor in model.blocks[0].state_dict().values())
    assert json.loads(estimated(capsys, tmp_path, "--json", "--dtypes", "float16", "int8"))["dtypes"] == {
        "float16": {"largest_layer": 2 * block, "total": 2 * total, "training_with_adam": 8 * total},
        "int8": {"largest_layer": block, "total": total, "training_with_adam": None},
    }
    assert re.search(rf"float32 +{block / 256:.2f} KiB +{total / 256:.2f} KiB", estimated(capsys, tmp_path))


def test_estimate_counts_tied_weights_once_in_a_file_that_is_read_whole(tmp_path, capsys):
    weight = torch.ones(2, 5)
    state = {"embed": weight, "head": weight.detach(), "other": weight.clone()}
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    assert json.loads(estimated(capsys, tmp_path, "--json"))["elements"] == 20


def test_estimate_needs_only_a_configuration(tmp_path, capsys):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=32, tie_word_embeddings=True, architectures=["LlamaForCausalLM"], **sizes)
    config.save_pretrained(tmp_path)
    total, (largest, _) = accelerate.utils.calculate_maximum_sizes(LlamaForCausalLM(config))
    found = json.loads(estimated(capsys, tmp_path, "--json"))["dtypes"]["float32"]
    assert (found["total"], found["largest_layer"]) == (total, largest)


@pytest.mark.parametrize(
    ("name", "message"), [("{}/no", "does not exist"), ("{}", "holds no"), ("no/model", "did not describe")]
)
def test_estimate_names_what_it_cannot_find(tmp_path, capsys, name, message):
    with pytest.raises(ConfigurationError, match=message):
        estimated(capsys, name.format(tmp_path))
