"""transformers, peft and skorch, unmodified."""

import pickle

import clients
import numpy as np
import pytest
import ranks
import torch
from safetensors.torch import load_file

import paceline
from paceline.cli.main import main

FSDP = {"fsdp": True, "fsdp_config": {"state_dict_type": "FULL_STATE_DICT"}}
SHARDS = {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}


def test_trainer_has_accelerates_losses_and_resumes_bit_for_bit(tmp_path):
    def curves():
        settings = [{}, {"stream": True}, {"accelerator_config": {"split_batches": True}}]
        return [clients.losses(tmp_path / "curve", **it) for it in settings]

    def ours():
        paceline.compat.activate()
        results = curves(), clients.losses(tmp_path / "curve", **FSDP), clients.rebalanced_rows(tmp_path / "curve")
        settings = [{}, {"stream": True}, FSDP, SHARDS, {"lora": True}, {"lora": True, **FSDP}]
        ends = [clients.check_resume(tmp_path / str(number), **it) for number, it in enumerate(settings)]
        return *results, ends[3]

    (got, sharded, first, end), (_, _, second, *_) = ranks.run(2, ours)
    want = ranks.run(2, curves)[0]
    assert len(want[0][0]) == 6 and [it[0] for it in got] == [it[0] for it in want]
    # With split_batches, Accelerate counts the losses of the rows that fill up the last batch.
    assert got[2][1] == pytest.approx(want[2][1], rel=0.05)
    torch.testing.assert_close([*got[:2], sharded], [*want[:2], want[0]], atol=1e-6, rtol=1e-5)
    assert sorted(first[0] + second[0]) == list(range(16)) and first[1] == second[1] == 2
    assert main(["merge-weights", str(tmp_path / "3/whole/checkpoint-6/pytorch_model_fsdp_0"), str(tmp_path)]) == 0
    merged = load_file(tmp_path / "model.safetensors")
    assert sorted(it.sum().item() for it in merged.values()) == sorted(it.sum().item() for it in end)


def test_lora_runs_and_merges_on_an_offloaded_base(tmp_path):
    in_memory, *others = ranks.run(1, lambda: paceline.compat.activate() or clients.merged_lora_logits(tmp_path))[0]
    torch.testing.assert_close(others, [in_memory] * 3)


def test_skorch_takes_a_plain_accelerator_and_its_pickle_predicts_each_row_once():
    def work():
        stored, want = clients.check_skorch(paceline.Accelerator())
        return stored, want, pickle.loads(stored).predict_proba(clients.table()[0])

    for stored, want, got in ranks.run(2, work):
        assert got.shape == (37, 2)
        np.testing.assert_allclose([got, pickle.loads(stored).predict_proba(clients.table()[0])], [want] * 2, atol=1e-6)
