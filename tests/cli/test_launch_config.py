"""Flags, config files, `paceline config` and `paceline env`. `accelerate config` wrote the files in configs/."""

import io
import os
import re
from pathlib import Path

import pytest
import torch
import yaml
from accelerate.commands import config as theirs, launch as their_launch
from accelerate.utils import prepare_multi_gpu_env

from paceline import ConfigurationError, UnsupportedError
from paceline.cli import launch_job, precedence, settings
from paceline.cli.config_file import load_config_from_file
from paceline.cli.launch import launch_command_parser
from paceline.cli.main import main
from paceline.config import environment

CONFIGS = Path(__file__).with_name("configs")
CLEAN = """\
distributed_type: FSDP
use_cpu: true
mixed_precision: 'no'
num_processes: 4
num_machines: '1:2'
main_process_ip: node0
fsdp_config:
  fsdp_auto_wrap_policy: SIZE_BASED_WRAP
  fsdp_min_num_params: 1000
  fsdp_offload_params: false
  fsdp_transformer_layer_cls_to_wrap: Block,Head
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))


def job(flags="", file=None, notes=None):
    options = vars(launch_command_parser().parse_args([*flags.split(), "x.py"]))
    given = {name: options[name] for name in settings.SETTINGS if options[name] is not None}
    return launch_job.job(
        precedence.merge(given, file and load_config_from_file(file), ([] if notes is None else notes).append), []
    )


@pytest.fixture
def write(tmp_path):
    def write(text):
        (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "c.yaml"

    return write


def sharding(variables):
    wanted = ("FSDP_", "PARALLELISM_CONFIG_", "ACCELERATE_USE_FSDP", "ACCELERATE_USE_PARALLELISM_CONFIG")
    return {name: value for name, value in variables.items() if name.startswith(wanted)}


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN,
        CLEAN.replace("'", ""),
        CLEAN.replace("'no'", "false"),
        CLEAN.replace("FSDP", "fsdp").replace("SIZE_BASED_WRAP", "size-based-wrap").replace("'no'", "NO"),
        CLEAN.replace("true", "Yes").replace("false", "'False'").replace("num_processes", "Num-Processes"),
        CLEAN.replace(": 4", ': "4"').replace("1000", "1e3").replace("Block,Head", "[Block, Head]"),
        CLEAN.replace("1000", "1_000").replace(": 4", ": 4.0").replace(",", ", ").replace("\n", "  # why\n"),
        "---\n" + CLEAN + "deepspeed_config: {}\ngpu_ids: null\ntpu_name: ~\nmain_process_port:\n",
        b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        yaml.safe_dump(yaml.safe_load(CLEAN), default_flow_style=True),
    ],
    ids=[
        "clean",
        "unquoted",
        "redumped",
        "case",
        "booleans",
        "numbers",
        "comments",
        "blanks",
        "Windows",
        "UTF-16",
        "flow",
    ],
)
def test_file_means_the_same_however_it_is_typed(write, typed):
    planned = job(file=write(typed))
    assert (planned.processes, planned.fewest_machines, planned.most_machines, planned.address) == (2, 1, 2, "node0")
    assert planned.variables == {
        "ACCELERATE_USE_CPU": "true",
        "ACCELERATE_MIXED_PRECISION": "no",
        "ACCELERATE_USE_FSDP": "true",
        "FSDP_AUTO_WRAP_POLICY": "SIZE_BASED_WRAP",
        "FSDP_MIN_NUM_PARAMS": "1000",
        "FSDP_OFFLOAD_PARAMS": "false",
        "FSDP_TRANSFORMER_CLS_TO_WRAP": "Block,Head",
    }


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("", " is empty"),
        ("# nothing\n\n", " is empty"),
        (CLEAN.replace("  ", "\t"), ", line 8: YAML does not allow tabs"),
        ("debug:\tfalse", ", line 1: YAML does not allow tabs"),
        ("debug: no\nnum_proceses: 2", r", line 2: num_proceses is not a known key. Did you mean num_processes\?"),
        (CLEAN + "  fsdp_verson: 2", r", line 12: fsdp_verson .* of fsdp_config. Did you mean fsdp_version\?"),
        ("parallelism_config:\n  tp_size: 2", r", line 2: .*Did you mean parallelism_config_tp_size\?"),
        ("dynamo_config: {mode: default}", r", line 1: .*Did you mean dynamo_mode\?"),
        (CLEAN + "fsdp_version: 2", ", line 12: fsdp_version belongs indented under `fsdp_config:`"),
        (CLEAN + "  max_restarts: 2", ", line 12: max_restarts belongs at the top level"),
        (CLEAN + "num_processes: 2", ", line 12: num_processes is already set in line 4"),
        ("mixed_precision: bfloat16", r", line 1: mixed_precision: 'bfloat16' .*Did you mean bf16\?"),
        ("distributed_type: multigpu", r", line 1: .*Did you mean MULTI_GPU\?"),
        ("num_processes: 2.5", ", line 1: num_processes: '2.5' is not valid. Use an integer"),
        ("num_processes: [1, 2]", ", line 1: num_processes: it takes one value"),
        ("num_processes:2", ", line 1: .*a space after the colon"),
        ("debug: no\nnum_processes:2\nuse_cpu: yes", r", line 3 \(or what begins in line 2\): .*after the colon"),
        (CLEAN.replace("  ", "\u00a0\u00a0"), ", line 8: this holds a non-breaking space"),
        ("fsdp_config: true", ", line 1: fsdp_config must hold lines"),
        ("role: café".encode("latin-1"), " is not UTF-8"),
        (CLEAN.replace(": FSDP", ": MULTI_GPU"), " has an fsdp_config, but its distributed_type is MULTI_GPU"),
    ],
)
def test_fault_in_a_file_is_named_with_its_line(write, typed, message):
    with pytest.raises(ConfigurationError, match=re.escape(str(write(typed))) + message):
        job(file=write(typed))


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("distributed_type: deepspeed\ndeepspeed_config:\n  offload_param_device: nvme", "NVMe"),
        ("num_machines: 2\ndeepspeed_config:\n  deepspeed_multinode_launcher: pdsh", "DeepSpeed's launcher"),
        ("distributed_type: MEGATRON_LM", "Megatron"),
        ("distributed_type: XLA\ntpu_name: mine", "TPU"),
        ("distributed_type: TPU", "TPU"),
        ("compute_environment: Amazon_SageMaker\ndistributed_type: DATA_PARALLEL\nregion: eu", "SageMaker"),
        ("mixed_precision: FP8\nfp8_config:\n  backend: TE", "FP8"),
    ],
)
def test_other_back_end_is_refused_by_name(write, typed, name):
    with pytest.raises(UnsupportedError, match=f"asks for .*{name}.*does not implement"):
        job(file=write(typed))


@pytest.mark.parametrize("path", sorted(CONFIGS.iterdir()), ids=lambda path: path.stem)
def test_file_that_accelerate_wrote_gives_its_own_values(path):
    written, planned = yaml.safe_load(path.read_text()), job("--cpu", path)
    assert (planned.processes * planned.most_machines, planned.most_machines) == (
        written["num_processes"],
        written["num_machines"],
    )
    sections = {**written.get("fsdp_config", {}), **written.get("parallelism_config", {})}
    sections |= {f"parallelism_config_{key}": it for key, it in written.get("tp_config", {}).items()}
    want = {key.upper(): str(value).upper() for key, value in sections.items()}
    want |= {"ACCELERATE_USE_FSDP": "TRUE"} if written["distributed_type"] == "FSDP" else {}
    want |= {"ACCELERATE_USE_PARALLELISM_CONFIG": "TRUE"} if "parallelism_config_tp_size" in sections else {}
    assert {name: value.upper() for name, value in sharding(planned.variables).items()} == want


def test_each_of_accelerates_flags_is_taken_or_refused_by_name(capsys):
    ours = {flag for action in launch_command_parser()._actions for flag in action.option_strings}
    flags = [flag for action in their_launch.launch_command_parser()._actions for flag in action.option_strings]
    assert len(ours & set(flags)) > 100
    for flag in set(flags) - ours:
        assert "does not implement" in (settings.refusal(flag) or ""), flag
    with pytest.raises(SystemExit):
        main(["launch", "--megatron_lm_tp_degree", "3", "x.py"])
    assert "--megatron_lm_tp_degree asks for Megatron-LM" in capsys.readouterr().err


def test_flags_give_the_variables_that_accelerate_gives():
    flags = """--use_fsdp --fsdp_version 2 --fsdp_offload_params true --fsdp_min_num_params 7 --fsdp_sharding_strategy
    NO_SHARD --fsdp_reshard_after_forward false --fsdp_auto_wrap_policy NO_WRAP --fsdp_transformer_layer_cls_to_wrap A,B
    --fsdp_backward_prefetch BACKWARD_POST --fsdp_state_dict_type SHARDED_STATE_DICT --fsdp_forward_prefetch true
    --fsdp_use_orig_params false --fsdp_cpu_ram_efficient_loading false --fsdp_sync_module_states true
    --fsdp_activation_checkpointing true --fsdp_activation_checkpointing_offload false --use_parallelism_config
    --parallelism_config_dp_replicate_size 2 --parallelism_config_dp_shard_size 3 --parallelism_config_tp_size 4
    --parallelism_config_cp_size 1 --parallelism_config_cp_backend torch --parallelism_config_sp_size 1
    --parallelism_config_sp_backend deepspeed --mixed_precision bf16 --dynamo_backend eager --dynamo_mode max-autotune
    --dynamo_use_fullgraph --dynamo_use_dynamic --debug --num_processes 2 --num_machines 1 --gpu_ids 0,1
    --dynamo_use_regional_compilation --num_cpu_threads_per_process 3 --main_process_port 0"""
    want = prepare_multi_gpu_env(their_launch.launch_command_parser().parse_args([*flags.split(), "x.py"]))
    got = job(flags).variables
    assert got.pop("CUDA_VISIBLE_DEVICES") == "0,1"
    assert sharding(got) == sharding(want)
    assert {name: value.lower() for name, value in got.items()} == {name: want[name].lower() for name in got}


def test_only_what_was_given_is_passed_on():
    assert job().variables == {}
    assert job("--cpu --use_fsdp").variables == {"ACCELERATE_USE_CPU": "true", "ACCELERATE_USE_FSDP": "true"}
    assert job("--parallelism-config-tp-size 2").variables == {
        "ACCELERATE_USE_PARALLELISM_CONFIG": "true",
        "PARALLELISM_CONFIG_TP_SIZE": "2",
    }


def test_flags_go_before_the_file(write, monkeypatch):
    planned = job("--num_machines 1 --num_processes 3 --fsdp_offload_params TRUE --mixed_precision bf16", write(CLEAN))
    shown = [
        planned.variables[it] for it in ("FSDP_OFFLOAD_PARAMS", "FSDP_MIN_NUM_PARAMS", "ACCELERATE_MIXED_PRECISION")
    ]
    assert (planned.processes, shown) == (3, ["true", "1000", "bf16"])
    assert "ACCELERATE_USE_FSDP" in job("--use_fsdp", write("distributed_type: DEEPSPEED")).variables
    assert job("--cpu", write("distributed_type: MULTI_GPU\nnum_processes: 2")).processes == 2
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 8)
    assert job("--multi_gpu", write(CLEAN)).variables == {"ACCELERATE_MIXED_PRECISION": "no"}
    assert [job(flags).processes for flags in ("", "--gpu_ids 1,3", "--cpu")] == [8, 2, 1]


def test_settings_without_effect_are_noted(write):
    job(file=write("enable_cpu_affinity: true\nipex_config:\n  ipex: true"), notes=(notes := []))
    assert [re.search(r"(\w+) has no effect", it)[1] for it in notes] == ["ipex_config", "enable_cpu_affinity"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num_machines 2", "need --main_process_ip"),
        ("--num_machines 2 --machine_rank 2", "Use 0 to 1"),
        ("--num_machines 1:2 --num_processes 3", "multiple of"),
        ("--multi_gpu --cpu", "needs GPUs"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, message):
    with pytest.raises(ConfigurationError, match=message):
        job(flags)


@pytest.mark.parametrize(
    "flags",
    [
        "--num_machines 3:2",
        "--rdzv_conf last_call=1",
        "--rdzv_conf timeout=x",
        "--tee 4",
        "--gpu_ids first",
        "--monitor_interval 0",
    ],
)
def test_bad_value_is_refused(flags, capsys):
    with pytest.raises(SystemExit):
        job(flags)
    assert re.search(f"{flags.split()[0]}.*is not valid. Use", capsys.readouterr().err)


def test_srun_decides_the_machine_unless_that_is_ambiguous(write, monkeypatch):
    step = {"STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 2, "PROCID": 1, "STEP_NODELIST": "n[3-4]", "JOB_ID": 7}
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    planned = job(file=write("num_machines: 2\nmachine_rank: 0"))
    assert (planned.most_machines, planned.machine_rank, planned.address) == (2, 1, "n3")
    assert job("--num_machines 1").most_machines == 1
    with pytest.raises(ConfigurationError, match="is 2, but the config file has num_machines: 1"):
        job(file=write("num_machines: 1"))
    monkeypatch.setenv("SLURM_STEP_NUM_NODES", "1")
    with pytest.raises(ConfigurationError, match="--ntasks-per-node=1"):
        job()


def test_default_file_is_accelerates(monkeypatch):
    monkeypatch.undo()
    assert environment.default_config_file() == Path(theirs.default_config_file)


def test_config_writes_the_answers_in_a_file_that_accelerate_reads_too(monkeypatch, capsys):
    answers = [
        "no",
        "two",
        "2",
        "1",
        "",
        "node0",
        "",
        "3",
        "BF16",
        "y",
        "size_based_wrap",
        "1e6",
        "",
        "",
        "yes",
        "eager",
    ]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(answers) + "\n"))
    assert main(["config"]) == 0 and "'two' is not valid" in capsys.readouterr().out
    path = environment.default_config_file()
    planned, read = job(file=path), theirs.load_config_from_file(str(path))
    assert (planned.processes, planned.machine_rank, planned.address, planned.port) == (3, 1, "node0", 29500)
    assert (read.num_processes, read.mixed_precision, read.fsdp_config["fsdp_min_num_params"]) == (6, "bf16", 10**6)
    assert planned.variables["FSDP_ACTIVATION_CHECKPOINTING"] == "true"
    assert planned.variables["ACCELERATE_DYNAMO_BACKEND"] == "eager"


def test_config_loses_no_file(write, monkeypatch):
    path = write("Num_Processes: '2'  # mine\n")
    monkeypatch.setattr("sys.stdin", io.StringIO("no\n"))
    assert [main(["config", *it, "--config_file", str(path)]) for it in ([], ["default"])] == [2, 0]
    assert "mine" in path.read_text()
    assert main(["config", "update", "--config_file", str(path)]) == 0
    assert path.read_text() == "num_processes: 2\n" and "mine" in path.with_name("c.yaml.bak").read_text()


def test_config_default_and_env(write, capsys):
    assert main(["config", "default", "--mixed_precision", "bf16"]) == 0
    assert theirs.load_config_from_file(str(environment.default_config_file())).mixed_precision == "bf16"
    assert main(["env"]) == 0
    shown = capsys.readouterr().out
    wanted = [
        f"- torch: {torch.__version__}",
        "  - mixed_precision: bf16",
        f"  - OMP_NUM_THREADS: {os.environ['OMP_NUM_THREADS']}",
    ]
    assert set(wanted) <= set(shown.splitlines())
    assert main(["env", "--config_file", str(write("debgu: true"))]) == 2
    assert re.search(r"(?s)- torch:.*Did you mean debug\?", capsys.readouterr().out)


def test_dynamo_flags_reach_the_plugin():
    from paceline import _setup

    with environment.changed(job("--dynamo_backend EAGER --dynamo_use_fullgraph --dynamo_use_dynamic").variables):
        plugin = _setup.dynamo(None, None)
    assert (plugin.backend, plugin.fullgraph, plugin.dynamic) == ("eager", True, True)


def test_either_name_of_the_strategy_as_a_flag_overrides_both_in_the_file(write):
    file, notes = write("distributed_type: MULTI_CPU\nfsdp_config:\n  fsdp_sharding_strategy: NO_SHARD"), []
    variables = job("--fsdp_reshard_after_forward true", file, notes).variables
    assert sharding(variables) == {"ACCELERATE_USE_FSDP": "true", "FSDP_RESHARD_AFTER_FORWARD": "true"}
    assert "shard the model" in notes[0]


def test_fp8_goes_to_the_ranks_if_it_is_torchaos(write):
    typed = "mixed_precision: fp8\nfp8_config:\n  backend: AO\n  pad_inner_dim: false\n"
    want = {"ACCELERATE_MIXED_PRECISION": "fp8", "ACCELERATE_FP8_PAD_INNER_DIM": "false"}
    assert job(file=write(typed + "  enable_fsdp_float8_all_gather: true")).variables == want
    assert job("--mixed_precision fp8 --fp8_backend ao --fp8_pad_inner_dim false").variables == want
    other = "mixed_precision: fp8\nfp8_config:\n  fp8_format: HYBRID\n  override_linear_precision: [no, no, no]"
    with pytest.raises(UnsupportedError, match=r"Transformer Engine.*--fp8_backend ao"):
        job(file=write(other))
    assert job("--mixed_precision bf16", write(other)).variables == {"ACCELERATE_MIXED_PRECISION": "bf16"}


ALIASES = "".join(f"  l{n}: &l{n} [{', '.join([f'*l{n - 1}' if n else 'x'] * 9)}]\n" for n in range(10))
CHAIN = "".join(f"  l{n}: &l{n} [{f'*l{n - 1}' if n else 'x'}]\n" for n in range(2000))


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (f"commands:\n{ALIASES}", "line 7: the aliases make more than 100,000 values"),
        (f"commands:\n{CHAIN}", "nested more than 20 levels"),
        ("commands: &all\n  again: *all\n", r"line 2: the alias \*all is a part of itself"),
        ("commands: " + "[" * 2000 + "]" * 2000, "nested more than 20 levels"),
        ("commands:\n" + "- a\n" * 100_000, "more than 256 kB"),
    ],
    ids=["wide aliases", "deep aliases", "recursive", "deep", "long"],
)
def test_file_that_would_take_long_to_read_is_refused(write, typed, message):
    with pytest.raises(ConfigurationError, match=message):
        job(file=write(typed))


def test_plain_alias_is_read(write):
    assert job(file=write("num_processes: &n 2\nmax_restarts: *n")).max_restarts == 2
