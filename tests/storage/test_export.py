"""Weights for other tools."""

import os

import pytest
import ranks
import safetensors.torch
import torch
from loops import digest
from torch import nn

from paceline import (
    Accelerator,
    ConfigurationError,
)


@pytest.mark.parametrize("safe", [True, False])
def test_save_model_writes_shards_that_transformers_loads(tmp_path, safe):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    config.save_pretrained(tmp_path)
    for size, files in [("1GB", 1), ("10KB", 5), (20_000, 3), ("1 GiB", 1)]:
        model = GPT2LMHeadModel(config)
        Accelerator().save_model(model, tmp_path, size, safe_serialization=safe)
        assert digest(GPT2LMHeadModel.from_pretrained(tmp_path)) == digest(model)
        found = len(list(tmp_path.glob("[mp]*")))
        assert found == 1 if files == 1 else found >= files
    with pytest.raises(ConfigurationError, match="max_shard_size='big'"):
        Accelerator().save_model(model, tmp_path, "big")


def test_save_writes_once_and_get_state_dict_has_the_plain_names(tmp_path):
    def work():
        accelerator = Accelerator()
        model = accelerator.prepare(nn.Linear(1, 1))
        accelerator.save(accelerator.process_index, tmp_path / "rank.pt")
        accelerator.save(accelerator.get_state_dict(model), tmp_path / "weights", safe_serialization=True)
        return list(accelerator.get_state_dict(model, unwrap=False))

    assert ranks.run(2, work)[0] == ["module.weight", "module.bias"]
    assert (torch.load(tmp_path / "rank.pt"), sorted(os.listdir(tmp_path))) == (0, ["rank.pt", "weights"])
    assert sorted(safetensors.torch.load_file(tmp_path / "weights")) == ["bias", "weight"]
