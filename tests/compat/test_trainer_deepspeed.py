"""DeepSpeed's configs under transformers' and trl's trainers, without DeepSpeed."""

import json
import sys

import deepspeed_jobs as jobs
import pytest
import torch
import trainers
from deepspeed_jobs import AUTO, TRAINERS, config, section

import paceline.compat

REAL = json.loads(jobs.RECORDED.read_text())
WHOLE = TRAINERS["stage 3 with its optimizer and scheduler"]
LAUNCHER = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}


@pytest.mark.parametrize("name", TRAINERS)
def test_trainer_has_the_real_deepspeeds_losses_and_norms_and_saves_whole_weights(reused_ranks, tmp_path, name):
    def work():
        paceline.compat.activate()
        import transformers

        job = jobs.trainer(tmp_path, TRAINERS[name])
        logs = jobs.logged(job)
        job.save_model(tmp_path / "model")
        job.accelerator.wait_for_everyone()
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict()
        assert all(torch.equal(saved[key], value.full_tensor()) for key, value in job.model.state_dict().items())
        assert "deepspeed" not in sys.modules
        return logs

    got = reused_ranks.run(2, work)[0]
    torch.testing.assert_close(torch.tensor(got), torch.tensor(REAL["trainers"][name]), rtol=1e-5, atol=0)


def in_bf16(trainer_class):
    class Halved(trainer_class):
        def __init__(self, model, *args, **kwargs):
            super().__init__(model.bfloat16(), *args, **kwargs)

    return Halved


RESUMED = {
    "stage 3": {"deepspeed": WHOLE},
    "stage 0 in bf16": {"deepspeed": config(0, **AUTO), "bf16": True, "subclass": in_bf16},
    "dpo at stage 0": {"deepspeed": config(0, **AUTO), "kind": "dpo"},
    "lora": {"deepspeed": config(2, **AUTO), "kind": "lora"},
    "sft by the launcher": {"env": LAUNCHER, "kind": "sft"},
    "dpo": {"deepspeed": WHOLE, "kind": "dpo"},
    "grpo": {"deepspeed": config(3, **AUTO), "kind": "grpo"},
}


@pytest.mark.parametrize("name", RESUMED)
def test_trainer_resumes_bit_for_bit(reused_ranks, tmp_path, name):
    def work():
        whole = trainers.run(tmp_path / "whole", max_steps=6, save_steps=4, **RESUMED[name])
        resumed = trainers.run(tmp_path / "resumed", tmp_path / "whole/checkpoint-4", max_steps=6, **RESUMED[name])
        assert torch.equal(resumed.weights, whole.weights) and whole.weights.dtype is torch.float32
        assert whole.warnings == resumed.warnings == [] and whole.logs[-1]["grad_norm"] > 0

    reused_ranks.run(2, work)


def test_trainer_goes_on_from_two_processes_on_one(reused_ranks, tmp_path):
    def work(folder, resume=None):
        return trainers.run(tmp_path / folder, resume, deepspeed=WHOLE, dropout=0.0, max_steps=6, save_steps=4).weights

    want = reused_ranks.run(2, work, "two")[0]
    got = reused_ranks.run(1, work, "one", tmp_path / "two/checkpoint-4")[0]
    torch.testing.assert_close(got, want, atol=1e-5, rtol=0)


def test_trls_trainers_give_what_they_give_under_ddp(reused_ranks, tmp_path):
    def work():
        for kind in ("sft", "dpo"):
            want = trainers.run(tmp_path, kind=kind, dropout=0.0, max_steps=3)
            got = trainers.run(tmp_path, kind=kind, dropout=0.0, max_steps=3, deepspeed=config(3, **AUTO))
            assert got.logs[0]["loss"] == pytest.approx(want.logs[0]["loss"], rel=1e-5)
            assert got.logs[0]["grad_norm"] == pytest.approx(want.logs[0]["grad_norm"], rel=1e-4)

    reused_ranks.run(2, work)


def test_trl_trains_lora_with_checkpointing_at_stage_3(reused_ranks, tmp_path):
    """Here it looks up DeepSpeed's version."""

    def work():
        paceline.compat.activate()
        import datasets
        import peft
        import trl

        sizes = {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_checkpointing": True}
        args = trl.SFTConfig(str(tmp_path), deepspeed=WHOLE, use_cpu=True, bf16=True, report_to=[], **sizes)
        data = datasets.Dataset.from_list([{"text": trainers.text(trainers.tokens(row))} for row in range(8)])
        parts = {"train_dataset": data, "processing_class": trainers.tokenizer(), "peft_config": peft.LoraConfig(r=2)}
        job = trl.SFTTrainer(trainers.network(0.0).bfloat16(), args, **parts)
        assert job.train().training_loss > 0
        job.save_model(tmp_path / "adapter")
        job.accelerator.wait_for_everyone()
        return peft.load_peft_weights(str(tmp_path / "adapter"))

    adapter = reused_ranks.run(2, work)[0]
    assert sorted(tuple(weight.shape) for weight in adapter.values()) == [(2, 8), (2, 8), (8, 2), (8, 2)]


def test_checkpoint_of_the_real_deepspeed_is_refused(reused_ranks, tmp_path):
    """At stage 0 `Trainer` would find the weights, and start its optimizer afresh."""
    folder = tmp_path / "checkpoint-2"
    (folder / "global_step2").mkdir(parents=True)
    for name in ("latest", "trainer_state.json", "model.safetensors", "global_step2/mp_rank_00_model_states.pt"):
        (folder / name).touch()

    def work():
        for asked in (True, folder):
            with pytest.raises(paceline.ResumeError, match="written by DeepSpeed"):
                trainers.run(tmp_path, asked, deepspeed=config(0, **AUTO))

    reused_ranks.run(2, work)


def test_config_that_contradicts_the_arguments_is_refused(reused_ranks, tmp_path):
    def work():
        faults = {
            "gradient_accumulation_steps is 5, but gradient_accumulation_steps is 2": {
                "gradient_accumulation_steps": 5
            },
            "gradient_clipping is 3.0, but max_grad_norm is 1.0": {"gradient_clipping": 3},
            "train_batch_size is 6, but the global batch is 12": {"train_batch_size": 6},
            "optimizer.params.lr is 0.5, but learning_rate is 0.01": {"optimizer": section("AdamW", lr=0.5)},
            "total_num_steps is 4, but the number": {"scheduler": section("WarmupDecayLR", total_num_steps=4)},
        }
        for message, keys in faults.items():
            with pytest.raises(paceline.ConfigurationError, match=message):
                trainers.run(tmp_path, deepspeed=config(2, **AUTO | keys))

    reused_ranks.run(2, work)


def test_trainer_resumes_pefts_qlora_exactly_with_and_without_a_config(reused_ranks, tmp_path):
    def work():
        paceline.compat.activate()
        import peft
        import transformers

        folder = tmp_path / "base"
        sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
        transformers.set_seed(0)
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).save_pretrained(folder)
        paceline.wait_for_everyone()
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")

        def with_qlora(trainer_class):
            def build(_, *args, **kwargs):
                base = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=four_bits)
                model = peft.get_peft_model(peft.prepare_model_for_kbit_training(base, False), peft.LoraConfig(r=64))
                return trainer_class(model, *args, **kwargs)

            return build

        zero = {"deepspeed": {"zero_optimization": {"stage": 2}}}
        for name, settings in {"ddp": {"optim": "adamw_bnb_8bit"}, "zero": zero}.items():
            settings = settings | {"subclass": with_qlora, "max_steps": 3}
            whole = trainers.run(tmp_path / name, save_steps=2, **settings)
            resumed = trainers.run(tmp_path / "resumed", tmp_path / name / "checkpoint-2", **settings)
            assert torch.equal(resumed.weights, whole.weights) and whole.logs[0]["grad_norm"] > 0
            assert whole.warnings == resumed.warnings == []

    reused_ranks.run(2, work)
