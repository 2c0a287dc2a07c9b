"""DeepSpeed's configs as people save and type them, and on their way through the launcher."""

import base64
import json
import os
import re
from pathlib import Path

import launches
import pytest
import trl
from accelerate.commands import launch as their_launch
from accelerate.utils import prepare_deepspeed_cmd_env
from test_launch_config import job

from paceline import ConfigurationError, DeepSpeedPlugin, HfDeepSpeedConfig, UnsupportedError
from paceline.cli.main import main
from paceline.config.deepspeed import translation

CLEAN = """\
{
  "train_batch_size": "auto",
  "gradient_accumulation_steps": 4,
  "gradient_clipping": 0.5,
  "bf16": {"enabled": true},
  "fp16": {"enabled": "auto", "loss_scale": 0, "hysteresis": 2},
  "optimizer": {"type": "AdamW", "params": {"lr": 3e-4, "betas": [0.9, 0.95], "weight_decay": "auto"}},
  "zero_optimization": {
    "stage": 3,
    "offload_optimizer": {"device": "cpu", "pin_memory": true},
    "overlap_comm": true,
    "reduce_bucket_size": "auto",
    "stage3_max_live_parameters": 1e9,
    "stage3_gather_16bit_weights_on_model_save": true
  },
  "steps_per_print": 2000
}
"""
MEANT = {
    "train_batch_size": "auto",
    "gradient_accumulation_steps": 4,
    "gradient_clipping": 0.5,
    "bf16.enabled": True,
    "fp16.enabled": "auto",
    "fp16.loss_scale": 0,
    "fp16.hysteresis": 2,
    "optimizer.type": "AdamW",
    "optimizer.params.lr": 0.0003,
    "optimizer.params.betas": (0.9, 0.95),
    "optimizer.params.weight_decay": "auto",
    "zero_optimization.stage": 3,
    "zero_optimization.offload_optimizer.device": "cpu",
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))

    def write(text, name="ds.json"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


def adding(entry):
    return CLEAN.replace('"steps_per_print": 2000', entry)


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").replace("  ", "\t"),
        CLEAN.replace("true", '"True"').replace('"auto"', '"Auto"').replace('"cpu"', '"CPU"').replace("AdamW", "adamw"),
        CLEAN.replace(": 4,", ": 4.0,").replace(": 3,", ': "3",').replace("3e-4", '"3e-4"'),
        CLEAN.replace('"bf16"', '"bfloat16"'),
        adding('"_comment": "für 8 GPUs", "_comment": "2", "scheduler": null, "gradient_clipping": 0.5'),
        adding('"amp": {"enabled": false, "opt_level": "O1"}, "tensor_parallel": {"autotp_size": 1}, "pipeline": {}'),
        adding('"activation_checkpointing": {"profile": false}, "compile": {"deepcompile": true}'),
    ],
)
def test_each_spelling_means_the_same(write, typed):
    assert HfDeepSpeedConfig(write(typed))._values() == MEANT


def test_config_may_be_a_dict_or_text_or_base64():
    forms = json.loads(CLEAN), CLEAN, base64.urlsafe_b64encode(CLEAN.encode()).decode()
    assert [HfDeepSpeedConfig(form)._values() for form in forms] == [MEANT] * 3
    with pytest.raises(ConfigurationError, match=r"file configs/zero3\.json does not exist"):
        DeepSpeedPlugin("configs/zero3.json")


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (" \n", " is empty"),
        ("[1]", " must hold one object"),
        (adding('"_by": "René"').encode("cp1252"), " is not UTF-8"),
        (adding('"steps_per_print": 2000,'), r", line 1[67], .* no comma after the last"),
        (adding("// none"), ", line 16, .* no comments"),
        (CLEAN.replace("true", "True"), ", line 5, .* in lower case"),
        (CLEAN.replace('"auto"', "auto"), ", line 2, .* auto in double quotes"),
        (CLEAN.replace('"', "'"), ", line 2, .* straight double quotes"),
        (CLEAN.replace("  ", "\xa0 "), ", line 2, .* non-breaking space"),
        (adding('"gradient_clipping": 1'), ' has "gradient_clipping" twice'),
        (CLEAN.replace("clipping", "cliping"), r": gradient_cliping is not a known .* mean gradient_clipping\?"),
        (CLEAN.replace("zero_optimization", "Zero_Optimisation"), r": Zero_Optimisation .* mean zero_optimization\?"),
        (CLEAN.replace("overlap_comm", "overlap_com"), r": zero_optimization.overlap_com .* mean overlap_comm\?"),
        (CLEAN.replace('"betas"', '"beta"'), r": optimizer.params.beta .* mean betas\?"),
        (CLEAN.replace("AdamW", "AdamWW"), r": optimizer.type is AdamWW.* mean AdamW\?"),
        (CLEAN.replace('"type": "AdamW", ', ""), ': optimizer has no "type"'),
        (adding('"offload_param": {"device": "cpu"}'), ": offload_param belongs inside zero_optimization"),
        (
            CLEAN.replace("overlap_comm", "gradient_clipping"),
            ": zero_optimization.gradient_clipping belongs at the top",
        ),
        (CLEAN.replace(": 3,", ": 4,"), ": zero_optimization.stage is 4, .* from 0 to 3"),
        (CLEAN.replace("0.5", "NaN"), ": gradient_clipping is NaN, .* number"),
        (CLEAN.replace("0.5", "null"), ": gradient_clipping is null. Use 0 for no clipping"),
        (CLEAN.replace(": 4,", ": 2.5,"), ": gradient_accumulation_steps is 2.5, .* integer"),
        (CLEAN.replace("0.5", '"0,5"'), ': gradient_clipping is "0,5", .* number'),
        (CLEAN.replace('{"enabled": true}', "true"), ": bf16 is true. It must be a section"),
        (CLEAN.replace('"cpu"', '"gpu"'), ': zero_optimization.offload_optimizer.device is "gpu", .* none, cpu'),
    ],
)
def test_fault_is_named_by_the_plugin_and_before_a_launch(write, typed, message):
    path = write(typed)
    for call in (lambda: DeepSpeedPlugin(str(path)), lambda: job(f"--deepspeed_config_file {path}")):
        with pytest.raises(ConfigurationError, match=re.escape(str(path)) + message):
            call()


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        (CLEAN.replace('"cpu"', '"nvme"'), "offload_optimizer.device asks for NVMe"),
        (CLEAN.replace("overlap_comm", "zero_quantized_weights"), "zero_quantized_weights asks for .*ZeRO"),
        (CLEAN.replace('"overlap_comm": true', '"zenflow": {}'), "zenflow asks for"),
        (CLEAN.replace("AdamW", "OneBitAdam"), "optimizer.type asks for OneBitAdam"),
        (CLEAN.replace('"lr": 3e-4', '"bias_correction": false'), "bias_correction asks for"),
        (adding('"amp": {"enabled": true}'), "amp asks for Apex"),
        (adding('"tensor_parallel": {"autotp_size": 4}'), "autotp_size asks for"),
        (adding('"curriculum_learning": {"enabled": true}'), "curriculum_learning asks for"),
        (adding('"gradient_allreduce_op": "sum"'), "gradient_allreduce_op asks for"),
        (adding('"scheduler": {"type": "WarmupLR", "params": {"last_batch_iteration": 7}}'), "last_batch_iteration"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(write, typed, name):
    with pytest.raises(UnsupportedError, match=f"{name}.*does not implement"):
        DeepSpeedPlugin(write(typed))


@pytest.mark.parametrize(
    ("zero", "offloads"),
    [
        ({"stage": 0, "offload_optimizer": {"device": "cpu"}}, False),
        ({"stage": 1, "offload_optimizer": {"device": "cpu"}}, True),
        ({"stage": 2, "cpu_offload": True}, True),
        ({"stage": 2, "offload_param": {"device": "cpu"}}, False),
        ({"stage": 3, "offload_param": {"device": "cpu"}}, True),
        ({"stage": 3, "offload_optimizer": {"device": "none"}}, False),
    ],
)
def test_offload_counts_at_the_stages_where_it_does_in_deepspeed(zero, offloads):
    plugin = translation.translate(HfDeepSpeedConfig({"zero_optimization": zero})).fsdp_plugin()
    assert (type(plugin.cpu_offload).__name__ == "CPUOffloadPolicy") == offloads


def test_flags_give_the_variables_that_accelerate_gives(write):
    flags = f"""--use_deepspeed --zero_stage 3 --offload_optimizer_device cpu --offload_param_device none
    --gradient_clipping 0.5 --gradient_accumulation_steps 4 --mixed_precision bf16 --zero3_init_flag true
    --zero3_save_16bit_model false --deepspeed_config_file {write(CLEAN)} --num_processes 2 --num_machines 1
    --deepspeed_moe_layer_cls_names Experts,Mixture"""
    theirs = their_launch.launch_command_parser().parse_args([*flags.split(), "x.py"])
    theirs.deepspeed_fields_from_accelerate_config = ""
    _, want = prepare_deepspeed_cmd_env(theirs)
    got = job(flags).variables
    assert len(got) == 9 and got == {name: want[name] for name in got}


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_trls_own_launch_files_work_also_once_rewritten(write, monkeypatch, stage):
    path = write(Path(trl.__file__).with_name("accelerate_configs").joinpath(f"zero{stage}.yaml").read_text(), "c.yaml")
    variables = job(file=path).variables
    assert main(["config", "update", "--config_file", str(path)]) == 0 and job(file=path).variables == variables
    monkeypatch.setattr(os, "environ", os.environ | variables)
    assert variables["ACCELERATE_USE_DEEPSPEED"] == "true" and DeepSpeedPlugin().zero_stage == stage


def test_launch_file_and_flags_agree_or_say_why_not(write):
    typed = "distributed_type: DEEPSPEED\ndeepspeed_config:\n  zero_stage: 2\n  gradient_accumulation_steps: auto\n"
    path = write(typed + "  gradient_clipping: 'auto'\n  deepspeed_multinode_launcher: pdsh\n", "c.yaml")
    stage_3 = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}
    assert job("--zero_stage 3", path).variables == job("--zero_stage 3").variables == stage_3
    assert job("--use_fsdp", path).variables == {"ACCELERATE_USE_FSDP": "true"}
    assert job("--use_deepspeed --zero_stage 3", write("distributed_type: FSDP", "c.yaml")).variables == stage_3
    faults = {
        "--use_deepspeed --use_fsdp|": "both say how to shard",
        "--gradient_clipping 1|": "Add --use_deepspeed",
        f"|{typed.replace('DEEPSPEED', 'MULTI_GPU')}": "has a deepspeed_config, but its distributed_type is MULTI_GPU",
        f"|{typed.replace('zero_stage', 'zero_stag')}": r"line 3: zero_stag .* Did you mean zero_stage\?",
        f"|{typed.replace('  zero_stage', 'zero_stage').split('  ')[0]}": "belongs indented under `deepspeed_config:`",
    }
    for given, message in faults.items():
        flags, text = given.split("|")
        with pytest.raises(ConfigurationError, match=message):
            job(flags, write(text, "c.yaml") if text else None)


def test_launched_script_follows_its_json_file(write, tmp_path):
    text = f"distributed_type: DEEPSPEED\nnum_processes: 2\ndeepspeed_config:\n  deepspeed_config_file: {write(CLEAN)}"
    script = launches.script(
        tmp_path,
        "import torch, paceline\n"
        "accelerator = paceline.Accelerator()\n"
        "model = torch.nn.Linear(2, 2)\n"
        "model, optimizer = accelerator.prepare(model, paceline.DummyOptim(model.parameters(), weight_decay=0.25))\n"
        "group = optimizer.param_groups[0]\n"
        "accelerator.print(type(model.weight).__name__, accelerator.mixed_precision, group['lr'], "
        "group['weight_decay'], accelerator.gradient_accumulation_steps)",
    )
    done = launches.run("launch", "--config_file", write(text, "c.yaml"), script, forking=True)
    assert done.stdout == "DTensor bf16 0.0003 0.25 4\n" and done.stderr.count("config is translated") == 1
