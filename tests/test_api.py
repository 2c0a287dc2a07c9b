"""The public names, their signatures, and their answers to bad arguments."""

import inspect

import accelerate
import pytest
import torch
from torch.utils.data import DataLoader

import paceline
from paceline import Accelerator, ConfigurationError, UnsupportedError


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(it.name, getattr(it.default, "value", it.default)) for it in found if it.kind is it.POSITIONAL_OR_KEYWORD]


def shared(ours, theirs, names):
    return [
        (name, getattr(ours, name), getattr(theirs, name)) for name in names if callable(getattr(theirs, name, None))
    ]


def test_signatures_are_accelerates():
    methods = [name for name in dir(Accelerator) if not name.startswith("_")]
    functions = [name for name in paceline.utils.__all__ if not name.endswith("Type")]
    pairs = shared(Accelerator, accelerate.Accelerator, methods) + shared(paceline.utils, accelerate.utils, functions)
    pairs += shared(paceline, accelerate, ["Accelerator", "PartialState", "skip_first_batches"])
    pairs += shared(paceline.logging, accelerate.logging, ["get_logger"])
    assert len(pairs) > 60
    for name, ours, theirs in pairs:
        want = [(it, None if type(default) is object else default) for it, default in parameters(theirs)]
        assert parameters(ours)[: len(want)] == want, name


def test_every_public_name_resolves():
    assert {*paceline._api.__all__, "__version__"} == set(paceline.__all__) > set(paceline.utils.__all__)
    assert all(getattr(paceline, name) for name in paceline.__all__)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Accelerator(mixed_precision="half"), "mixed_precision='half'.*no, fp16, bf16"),
        (lambda: Accelerator(gradient_accumulation_steps=0), "gradient_accumulation_steps=0.*at least 1"),
        (lambda: Accelerator(gradient_accumulation_steps=2.5), r"gradient_accumulation_steps=2\.5.*integer"),
        (lambda: Accelerator(dynamo_backend="fast"), "dynamo_backend='fast'.*inductor"),
        (lambda: Accelerator(rng_types=["numpy"]), "rng_types='numpy'.*generator, torch"),
        (lambda: Accelerator(cpu="no"), "cpu='no'.*True or False"),
        (lambda: Accelerator(kwargs_handlers=[{}]), "kwargs_handlers holds a dict.*GradScalerKwargs"),
        (lambda: Accelerator(dataloader_config={}), "dataloader_config must be of type DataLoaderConfiguration"),
        (lambda: Accelerator(reproducible=True), "needs global_batch_size"),
        (
            lambda: Accelerator(global_batch_size=8, gradient_accumulation_steps=2),
            "Leave out gradient_accumulation_steps",
        ),
        (lambda: Accelerator().reduce(torch.ones(1), "avg"), "reduction='avg'.*sum, mean, max, none"),
        (lambda: Accelerator().broadcast(torch.ones(1), 1), "from_process=1.*from 0 to 0"),
        (lambda: Accelerator().prepare(1, device_placement=True), "device_placement=True.*list of 1"),
        (lambda: Accelerator().prepare_data_loader([1]), "data_loader must be of type DataLoader"),
        (lambda: Accelerator().register_for_checkpointing(1), "state_dict.*int"),
        (lambda: Accelerator().resume(), "project_dir"),
        (lambda: Accelerator().save_state(), "output_dir"),
        (lambda: Accelerator().epochs(-1), "num_epochs=-1"),
        (lambda: Accelerator(project_dir="run").checkpoint(every=0), "every=0.*at least 1"),
        (lambda: Accelerator(project_dir="run").checkpoint(keep=0), "keep=0.*at least 1"),
        (lambda: paceline.skip_first_batches(DataLoader([1]), -1), "num_batches=-1"),
        (lambda: paceline.ProjectConfiguration(total_limit=0), "total_limit=0"),
        (lambda: paceline.DataLoaderConfiguration(even_batches="no"), "even_batches='no'"),
        (lambda: paceline.DistributedDataParallelKwargs(comm_hook="zip"), "comm_hook='zip'.*power_sgd"),
        (lambda: paceline.InitProcessGroupKwargs(timeout=5), "timeout must be of type timedelta"),
        (lambda: paceline.get_logger("x", "loud"), "log_level='loud'.*DEBUG"),
    ],
)
def test_bad_argument_is_named_with_the_valid_values(call, message):
    with pytest.raises(ConfigurationError, match=message):
        call()


@pytest.mark.parametrize("name", ["megatron_lm_plugin", "torch_tp_plugin"])
def test_option_that_is_not_implemented_names_itself(name):
    with pytest.raises(UnsupportedError, match=name):
        Accelerator(**{name: "fp8"})


def test_environment_gives_defaults_and_arguments_win(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "BF16")
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    default, explicit = Accelerator(), Accelerator(mixed_precision="no", gradient_accumulation_steps=2)
    assert [(it.mixed_precision, it.gradient_accumulation_steps) for it in (default, explicit)] == [
        ("bf16", 4),
        ("no", 2),
    ]
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    assert Accelerator().deepspeed_plugin.gradient_accumulation_steps == 4
    monkeypatch.setenv("ACCELERATE_USE_MEGATRON_LM", "true")
    with pytest.raises(UnsupportedError, match="ACCELERATE_USE_MEGATRON_LM"):
        Accelerator()
