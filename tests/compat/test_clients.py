"""transformers, peft and skorch, unmodified."""

import functools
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
DATA = {"dataset": {}, "stream": {"stream": True}, "split batches": {"accelerator_config": {"split_batches": True}}}
RESUMED = {
    "dataset": {},
    "stream": {"stream": True},
    "fsdp": FSDP,
    "lora": {"lora": True},
    "lora with fsdp": {"lora": True, **FSDP},
}


@pytest.fixture
def on_paceline(reused_ranks):
    """Runs a function on two ranks, where `accelerate` is Paceline's."""

    def activated(function):
        paceline.compat.activate()
        return function()

    return lambda function, *args, **kwargs: reused_ranks.run(
        2, activated, functools.partial(function, *args, **kwargs)
    )


@pytest.fixture(scope="module")
def accelerates_losses(tmp_path_factory):
    """Gives the training losses and the evaluation loss under the real Accelerate, for a name in `DATA`."""
    folder = tmp_path_factory.mktemp("accelerate")
    with ranks.Reused() as real:
        yield functools.cache(lambda name: real.run(2, lambda: clients.losses(folder, **DATA[name]))[0])


@pytest.mark.parametrize("data", DATA)
def test_trainer_has_accelerates_losses(tmp_path, on_paceline, accelerates_losses, data):
    training, evaluation = on_paceline(clients.losses, tmp_path, **DATA[data])[0]
    want_training, want_evaluation = accelerates_losses(data)
    assert len(training) == 6 and training == want_training
    if data == "split batches":  # Accelerate counts the losses of the rows that fill up the last batch.
        assert evaluation == pytest.approx(want_evaluation, rel=0.05)
    else:
        torch.testing.assert_close(evaluation, want_evaluation, atol=1e-6, rtol=1e-5)


def test_trainer_under_fsdp_has_accelerates_losses_under_ddp(tmp_path, on_paceline, accelerates_losses):
    got = on_paceline(clients.losses, tmp_path, **FSDP)[0]
    torch.testing.assert_close(got, accelerates_losses("dataset"), atol=1e-6, rtol=1e-5)


def test_trainers_rebalanced_batches_are_not_split_again(tmp_path, on_paceline):
    (first, first_length), (second, second_length) = on_paceline(clients.rebalanced_rows, tmp_path)
    assert sorted(first + second) == list(range(16))
    assert first_length == second_length == 2


@pytest.mark.parametrize("name", RESUMED)
def test_trainer_resumes_bit_for_bit(tmp_path, on_paceline, name):
    on_paceline(clients.check_resume, tmp_path, **RESUMED[name])


def test_trainers_shards_resume_bit_for_bit_and_merge(tmp_path, on_paceline):
    end = on_paceline(clients.check_resume, tmp_path, **SHARDS)[0]
    assert main(["merge-weights", str(tmp_path / "whole/checkpoint-6/pytorch_model_fsdp_0"), str(tmp_path)]) == 0
    merged = load_file(tmp_path / "model.safetensors").values()
    assert sorted(tensor.sum().item() for tensor in merged) == sorted(tensor.sum().item() for tensor in end)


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
