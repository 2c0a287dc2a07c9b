"""QLoRA, quantized loading and fp8, on the real bitsandbytes and torchao. The oracles use those without Paceline."""

import copy
import os
import pickle
import sys

import documented
import libraries
import pytest
import ranks
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paceline
from paceline import (
    Accelerator,
    AORecipeKwargs,
    BnbQuantizationConfig,
    ConfigurationError,
    ConfigurationWarning,
    FullyShardedDataParallelPlugin,
    ResumeError,
    init_empty_weights,
    load_and_quantize_model,
)
from paceline.checkpoint.failure.keeper import Keeper

WIDTH = 64
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "fp32"}
INT8 = {"load_in_8bit": True, "torch_dtype": "fp32"}


def quantized_layer(kind, plain, device="cpu"):
    """As bitsandbytes' own manual has it."""
    import bitsandbytes as bnb

    sizes = plain.in_features, plain.out_features
    if kind == "int8":
        layer = bnb.nn.Linear8bitLt(*sizes, has_fp16_weights=False, threshold=6.0)
    else:
        storage = torch.bfloat16 if "stored" in kind else torch.uint8
        layer = bnb.nn.Linear4bit(*sizes, True, torch.float32, "double" in kind, kind[:3], storage)
    layer.load_state_dict(plain.state_dict())
    layer.requires_grad_(False)
    return layer.to(device) if device else layer


class Adapted(nn.Module):
    def __init__(self, kind, device):
        super().__init__()
        self.base = quantized_layer(kind, nn.Linear(WIDTH, WIDTH), device)
        self.lora_a = nn.Linear(WIDTH, WIDTH, bias=False)  # Below 4096 values, an 8-bit optimizer keeps 32 bits.

    def forward(self, inputs):
        return torch.tanh(self.base(inputs) + self.lora_a(inputs))


def qlora(kind, seed, device=None):
    torch.manual_seed(seed)
    return nn.Sequential(Adapted(kind, device), Adapted(kind, device))


def dense(seed):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))


def samples():
    inputs = torch.randn(24, WIDTH, generator=torch.Generator().manual_seed(5))
    return TensorDataset(inputs, inputs.flip(1).tanh())


def optimizer_for(model, name):
    import bitsandbytes as bnb

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if name.startswith("torchao"):
        from torchao import optim

        return getattr(optim, name.partition(".")[2])(trained, 0.01)
    return getattr(torch.optim if hasattr(torch.optim, name) else bnb.optim, name)(trained, 0.01)


def trained_weights(model):
    trained = [one for one in model.parameters() if one.requires_grad]
    return [(one.full_tensor() if hasattr(one, "full_tensor") else one).detach().cpu().clone() for one in trained]


class Job:
    def __init__(self, model, optimizer="SGD", **options):
        self.accelerator = Accelerator(**options)
        objects = model, optimizer_for(model, optimizer), DataLoader(samples(), 2)
        self.model, self.optimizer, self.loader = self.accelerator.prepare(*objects)

    def fit(self, updates):
        for inputs, targets in self.accelerator.steps(self.loader, updates):
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(nn.functional.mse_loss(self.model(inputs), targets) * 10)
                self.optimizer.step()
                self.optimizer.zero_grad()
            if self.accelerator.project_dir:
                self.accelerator.checkpoint(every=2)
        self.accelerator.end_training()
        return trained_weights(self.model)


def plain_torch(model, updates, autocast=False, divides_loss=False):
    """What three processes do. In bf16 it matters whether the losses are divided by three, or the gradient."""
    optimizer = torch.optim.SGD(
        [one for one in model.parameters() if one.requires_grad], 0.01 if divides_loss else 0.01 / 3
    )
    batches = iter(DataLoader(samples(), 2))
    for _ in range(updates):
        for inputs, targets in (next(batches) for _ in range(3)):
            with torch.autocast("cpu", torch.bfloat16, autocast):
                outputs = model(inputs)
            (nn.functional.mse_loss(outputs.float(), targets) * 10 / (3 if divides_loss else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return trained_weights(model)


def check_resume(folder, build, optimizer, options):
    """The resumed half is built from another seed, and has run once before it loads."""
    want = Job(build(0), optimizer, **options()).fit(5)
    Job(build(0), optimizer, project_dir=folder, **options()).fit(3)
    resumed = Job(build(1), optimizer, project_dir=folder, **options())
    start = trained_weights(resumed.model)
    with torch.no_grad():
        resumed.model(samples()[:2][0].to(resumed.accelerator.device))
    assert resumed.accelerator.resume() and resumed.accelerator.updates == 2
    torch.testing.assert_close(resumed.fit(5), want, atol=0, rtol=0)
    assert not torch.equal(start[0], want[0])
    return resumed


def sharded(**fields):
    return {"fsdp_plugin": FullyShardedDataParallelPlugin(**fields)}


# QLoRA

LAYOUTS = {"ddp": dict, "fsdp": sharded, "reproducible": lambda: {"global_batch_size": 6, "reproducible": True}}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["nf4 double", "int8"])
def test_qlora_trains_as_plain_torch_from_the_main_ranks_codes_and_scales(reused_ranks, kind, layout):
    def work():
        got = Job(qlora(kind, seed=int(os.environ["RANK"])), **LAYOUTS[layout]()).fit(3)
        torch.testing.assert_close(got, plain_torch(qlora(kind, 0, "cpu"), 3), atol=1e-6, rtol=0)

    reused_ranks.run(3, work)


RESUMED = {
    "nf4": ("nf4 double", "AdamW8bit", dict),
    "fp4 under bf16": ("fp4", "PagedAdamW8bit", lambda: {"mixed_precision": "bf16"}),
    "int8": ("int8", "Lion8bit", dict),
    "int8 under bf16": ("int8", "AdEMAMix8bit", lambda: {"mixed_precision": "bf16"}),
    "sharded": ("nf4 stored in bf16", "AdamW", lambda: sharded() | {"mixed_precision": "bf16"}),
    "sharded under fp16": ("nf4", "AdamW", lambda: sharded() | {"mixed_precision": "fp16"}),
    "gathered": ("int8", "AdamW", lambda: sharded(state_dict_type="FULL_STATE_DICT")),
    "whole adapters": ("nf4", "AdamW8bit", lambda: sharded(ignored_modules=".*lora_.*")),
}


def check_qlora(folder, name):
    kind, optimizer, options = RESUMED[name]
    job = check_resume(folder, lambda seed: qlora(kind, seed), optimizer, options)
    assert "8bit" not in optimizer or all(one["state1"].dtype is torch.uint8 for one in job.optimizer.state.values())


@pytest.mark.parametrize("name", RESUMED)
def test_qlora_resumes_exactly(reused_ranks, tmp_path, name):
    reused_ranks.run(3, check_qlora, tmp_path, name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", RESUMED)
def test_qlora_resumes_exactly_on_gpus(tmp_path, name):
    ranks.on_gpus(check_qlora, tmp_path, name)


def alone(reused_ranks, function):
    """On one process, which has imported the libraries already."""
    return reused_ranks.run(1, function)[0]


def test_reproducible_qlora_goes_on_with_the_same_bits_on_one_process(reused_ranks, tmp_path):
    def work(seed, updates, folder):
        job = Job(qlora("nf4 double", seed), "AdamW8bit", project_dir=tmp_path / folder, **LAYOUTS["reproducible"]())
        job.accelerator.resume()
        return job.fit(updates)

    reused_ranks.run(3, work, 0, 2, "resized")
    got, want = (reused_ranks.run(1, work, *arguments) for arguments in ((1, 5, "resized"), (0, 5, "whole")))
    torch.testing.assert_close(got, want, atol=0, rtol=0)


def test_quantized_weights_are_stored_once_are_copied_and_do_not_load_as_another_kind(reused_ranks, tmp_path):
    def work():
        from safetensors.torch import load_file

        def options():
            return {"project_config": paceline.ProjectConfiguration(tmp_path, save_frozen_once=True)}

        job = Job(qlora("nf4", 0), **options())
        job.fit(4)
        copied = pickle.loads(pickle.dumps(job))
        resumed = Job(qlora("nf4", 1), **options())
        files = [load_file(path) for path in tmp_path.glob("checkpoints/*/trained_0.safetensors")]
        assert len(files) == 2 and all("0.lora_a.weight" in one and "0.base.weight" not in one for one in files)
        resumed.accelerator.resume()
        inputs = samples()[:2][0]
        assert torch.equal(resumed.model(inputs), job.model(inputs)) and torch.equal(
            copied.model(inputs), job.model(inputs)
        )
        with pytest.raises(ResumeError, match="bitsandbytes__fp4"):
            Job(qlora("fp4", 0), **options()).accelerator.resume()

    alone(reused_ranks, work)


def test_evaluation_does_not_repack_a_trained_models_layers(reused_ranks):
    def work():
        model = qlora("nf4 double", 0, "cpu")
        model[0].base.support_avx512bf16_for_cpu = True  # As on a recent server's CPU.
        before = copy.deepcopy(model.state_dict())
        Accelerator().prepare(model).eval()(samples()[:2][0])
        torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)

    alone(reused_ranks, work)


def test_8_bit_optimizer_is_refused_for_sharded_weights(reused_ranks):
    def work():
        libraries.torchao()
        for name in ("AdamW8bit", "torchao.AdamW8bit"):
            with pytest.raises(ConfigurationError, match=r"AdamW8bit cannot step sharded weights.*ignored_modules"):
                Job(qlora("nf4", 0), name, **sharded())

    reused_ranks.run(3, work)


@pytest.mark.parametrize("bits", [8, 4])
def test_torchaos_optimizer_resumes_exactly_without_a_pickle(reused_ranks, tmp_path, bits):
    def work():
        libraries.torchao()
        with torch.compiler.set_stance("force_eager"):
            job = check_resume(tmp_path, dense, f"torchao.AdamW{bits}bit", dict)
        moment = next(iter(job.optimizer.state.values()))["exp_avg"]
        mark = Keeper().keep(moment, ())  # What checkpoint(on_failure=True) holds.
        before = moment.dequantize()
        moment.codes.zero_()
        assert torch.equal(mark.value().dequantize(), before) and not torch.equal(moment.dequantize(), before)
        return type(moment).__name__

    assert reused_ranks.run(3, work) == [f"OptimState{bits}bit"] * 3


# Loading


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(8, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 8, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return self.head(self.norm(hidden))


def loaded(folder, fields, **options):
    with init_empty_weights():
        model = Language()
    model.head.weight = model.embedding.weight
    return load_and_quantize_model(model, BnbQuantizationConfig(**fields), folder, **options)


def saved(folder):
    model = Language()
    Accelerator().save_model(model, folder)
    return model


def kinds(model):
    return [type(layer).__name__ for layer in (*model.layers, model.head)]


def check_loading(folder, kind, fields):
    plain = saved(folder / "plain")
    model = loaded(folder / "plain", fields)
    device = model.norm.weight.device
    want = copy.deepcopy(plain).to(device)
    want.layers = nn.ModuleList(quantized_layer(kind, layer, device) for layer in plain.layers)
    Accelerator().save_model(model, folder / "quantized")
    others = [
        loaded(folder / "quantized", fields),
        loaded(folder / "plain", fields, device_map="auto"),
        load_and_quantize_model(copy.deepcopy(plain), BnbQuantizationConfig(**fields)),
    ]
    tokens = torch.arange(8, device=device)
    assert all(torch.equal(one(tokens), want(tokens)) for one in (model, *others))
    assert kinds(model) == kinds(want) and model.head.weight is model.embedding.weight
    assert not any(one.requires_grad for one in model.layers.parameters()) and model.is_loaded_in_8bit == (
        kind == "int8"
    )


LOADED = {
    "nf4": NF4,
    "fp4 double": NF4 | {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": True},
    "int8": INT8,
}


@pytest.mark.parametrize("kind", LOADED)
def test_loaded_model_is_the_one_that_bitsandbytes_makes_also_from_its_own_export(reused_ranks, tmp_path, kind):
    reused_ranks.run(1, check_loading, tmp_path, kind, LOADED[kind])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", LOADED)
def test_loaded_model_is_the_one_that_bitsandbytes_makes_on_a_gpu(tmp_path, kind):
    check_loading(tmp_path, kind, LOADED[kind])


def test_layers_are_skipped_kept_in_fp32_or_offloaded_as_asked(reused_ranks, tmp_path):
    def work():
        plain = saved(tmp_path)
        half = {"load_in_4bit": True, "bnb_4bit_compute_dtype": "bf16"}
        model = loaded(tmp_path, half | {"skip_modules": ["layers.1"], "keep_in_fp32_modules": ["norm"]})
        assert kinds(model) == ["Linear4bit", "Linear", "Linear4bit", "Linear4bit"]
        assert (model.norm.weight.dtype, model.layers[1].weight.dtype) == (torch.float32, torch.bfloat16)
        assert torch.equal(model.embedding.weight, plain.embedding.weight.bfloat16())
        places = dict.fromkeys(("embedding", "layers.0", "layers.2", "norm", "head"), "cpu") | {"layers.1": "disk"}
        offloaded = loaded(tmp_path, NF4, device_map=places)
        want = loaded(tmp_path, NF4 | {"skip_modules": ["layers.1", "head"]})
        assert offloaded.layers[1].weight.is_meta and torch.equal(offloaded(torch.arange(8)), want(torch.arange(8)))

    alone(reused_ranks, work)


def test_quantized_layers_keep_their_hooks_and_altered_ones_stay(reused_ranks):
    def work():
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))
        layer = quantized_layer("nf4", model[0])
        handle = model[0].register_forward_hook(lambda module, inputs, output: 3 * output)
        model[1].forward = torch.neg
        nn.utils.spectral_norm(model[2])
        with pytest.warns(ConfigurationWarning, match="stay unquantized.*: 1.* 2"):
            load_and_quantize_model(model, BnbQuantizationConfig(**NF4))
        assert [type(one).__name__ for one in model] == ["Linear4bit", "Linear", "Linear", "Linear"]
        inputs = torch.randn(2, WIDTH)
        torch.testing.assert_close(model[:2](inputs), -3 * layer(inputs))
        handle.remove()
        torch.testing.assert_close(model[0](inputs), layer(inputs))

    alone(reused_ranks, work)


def test_loading_says_what_does_not_fit(reused_ranks, tmp_path):
    def work():
        state = {name: value.clone() for name, value in saved(tmp_path / "plain").state_dict().items()}
        Accelerator().save_model(loaded(tmp_path / "plain", NF4), tmp_path / "nf4")
        faults = {
            r"layers.0.weight has the shape \(2, 2\)": state | {"layers.0.weight": torch.ones(2, 2)},
            "saved as torch.int8, without scales": state | {"layers.0.weight": state["layers.0.weight"].char()},
            "lacks layers.0.weight": {name: value for name, value in state.items() if name != "layers.0.weight"},
            "lacks norm.bias": {name: value for name, value in state.items() if name != "norm.bias"},
        }
        for message, contents in faults.items():
            save_file(contents, tmp_path / "model.safetensors")
            with pytest.raises(ResumeError, match=message):
                loaded(tmp_path / "model.safetensors", NF4)
        with pytest.raises(ResumeError, match="saved in 4 bits, but the config asks for 8"):
            loaded(tmp_path / "nf4", INT8)
        with pytest.raises(ConfigurationError, match="Pass weights_location"):
            loaded(None, NF4)
        with pytest.raises(ConfigurationError, match="would have to be offloaded"):
            loaded(tmp_path / "plain", NF4, device_map="auto", max_memory={"cpu": 6000})
        with pytest.warns(ConfigurationWarning, match="names lm_head, which the model does not have"):
            loaded(tmp_path / "plain", NF4 | {"skip_modules": ["lm_head"]})
        with pytest.warns(ConfigurationWarning, match="no plain Linear layer"):
            loaded(tmp_path / "plain", NF4 | {"skip_modules": ["layers", "head"]})

    alone(reused_ranks, work)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (BnbQuantizationConfig, "Set one of load_in_8bit and load_in_4bit"),
        (lambda: BnbQuantizationConfig(load_in_4bit=True, bnb_4bit_quant_type="int4"), "fp4, nf4"),
        (lambda: BnbQuantizationConfig(load_in_8bit=True, torch_dtype=torch.int8), "torch_dtype=.*fp32, fp16, bf16"),
        (lambda: BnbQuantizationConfig(load_in_8bit=True, skip_modules="head"), "Use a list of names"),
        (lambda: AORecipeKwargs(config="rowwise"), "must be a Float8LinearConfig"),
        (lambda: Accelerator(kwargs_handlers=[AORecipeKwargs()]), "need mixed_precision='fp8'"),
    ],
)
def test_bad_setting_is_named(call, message):
    with pytest.raises(ConfigurationError, match=message):
        call()


def test_missing_library_is_named_with_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao.float8", None)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(ConfigurationError, match="pip install torchao"):
        Accelerator(mixed_precision="fp8")
    with pytest.raises(ConfigurationError, match="pip install bitsandbytes"):
        load_and_quantize_model(Language(), BnbQuantizationConfig(**NF4))


# fp8

FP8 = {"mixed_precision": "fp8"}


def test_fp8_layer_multiplies_values_that_are_rounded_to_8_bits(reused_ranks):
    def rounded(values, dtype=torch.float8_e4m3fn):
        scale = (torch.finfo(dtype).max / values.abs().max().double()).float()
        return (values.float() * scale).to(dtype).float() / scale

    def work():
        libraries.torchao()
        model = dense(0)
        seen = []
        model[1].register_forward_hook(lambda _, inputs, output: seen.extend((inputs[0], output)))
        output = Accelerator(**FP8).prepare(model)(samples()[:16][0])
        assert [type(layer).__name__ for layer in model] == ["Linear", "Float8Linear", "Float8Linear", "Linear"]
        want = (rounded(seen[0]) @ rounded(model[1].weight).T).bfloat16() + model[1].bias.bfloat16()
        assert torch.equal(seen[1], want) and output.dtype is torch.float32
        assert list(model.state_dict()) == list(dense(0).state_dict())

    alone(reused_ranks, work)


def distance(first, second):
    return torch.cat([(one - other).flatten() for one, other in zip(first, second, strict=True)]).norm().item()


@pytest.mark.parametrize("layout", ["ddp", "reproducible", "fsdp", "deepspeed"])
def test_fp8_update_is_the_one_that_torchao_makes_by_itself(reused_ranks, layout):
    def network():
        return dense(0).bfloat16().float()  # FSDP gathers the weights in bf16, before they are rounded to fp8.

    def work():
        libraries.torchao()
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        zero = paceline.DeepSpeedPlugin(zero_stage=3, gradient_clipping=0)
        options = {"deepspeed_plugin": zero} if layout == "deepspeed" else LAYOUTS[layout]()
        got = Job(network(), **FP8, **options).fit(1)
        model = network()
        config = Float8LinearConfig(emulate=True)
        convert_to_float8_training(model, module_filter_fn=lambda _, name: name in ("1", "2"), config=config)
        plain = {"updates": 1, "autocast": True, "divides_loss": layout == "reproducible"}
        want = plain_torch(model, **plain)
        return distance(got, want), distance(plain_torch(network(), **plain), want)

    for from_torchao, of_bf16 in reused_ranks.run(3, work):
        assert from_torchao < of_bf16 / 1000


def check_fp8(folder, layout):
    libraries.torchao()
    from torchao.float8 import Float8LinearConfig

    def options():
        config = Float8LinearConfig.from_recipe_name("rowwise") if layout == "ddp" else None
        recipe = AORecipeKwargs(config, lambda _, name: name != "3", enable_fsdp_float8_all_gather=True)
        return FP8 | LAYOUTS[layout]() | {"kwargs_handlers": [recipe]}

    job = check_resume(
        folder, lambda seed: dense(seed).bfloat16() if layout == "fsdp" else dense(seed), "AdamW", options
    )
    assert ["Float8" in type(layer).__name__ for layer in job.accelerator.unwrap_model(job.model)] == [True] * 3 + [
        False
    ]


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_fp8_resumes_exactly(reused_ranks, tmp_path, layout):
    reused_ranks.run(3, check_fp8, tmp_path, layout)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_fp8_resumes_exactly_on_gpus(tmp_path, layout):
    ranks.on_gpus(check_fp8, tmp_path, layout)


def test_fp8_leaves_other_layers_alone_and_its_job_is_copied(reused_ranks):
    def work():
        libraries.torchao()
        job = Job(dense(0), **FP8)
        job.fit(1)
        torch.testing.assert_close(pickle.loads(pickle.dumps(job)).fit(3), job.fit(3), atol=0, rtol=0)
        shared = nn.Linear(16, 16)
        others = nn.Linear(16, 8), nn.utils.parametrizations.weight_norm(nn.Linear(16, 16))
        others += (nn.utils.spectral_norm(nn.Linear(16, 16)),)
        model = job.accelerator.prepare(nn.Sequential(nn.Linear(16, 16), shared, shared, *others, nn.Linear(16, 16)))
        assert [number for number, one in enumerate(model) if "Float8" in type(one).__name__] == [1, 2]
        assert model[1] is model[2] and job.accelerator.prepare(model) is model
        assert type(job.accelerator.prepare_model(dense(0), evaluation_mode=True)[1]) is nn.Linear
        with pytest.warns(ConfigurationWarning, match="No layer of Linear is converted to fp8"):
            job.accelerator.prepare(nn.Linear(16, 16))
        os.environ["ACCELERATE_FP8_BACKEND"] = "TE"
        with pytest.raises(paceline.UnsupportedError, match="ACCELERATE_FP8_BACKEND=TE"):
            Accelerator(**FP8)

    alone(reused_ranks, work)


@pytest.mark.parametrize("heading", ["QLoRA", "fp8"])
def test_documented_example(reused_ranks, heading):
    def work():
        libraries.torchao()
        return documented.printed_by(code)

    code, printed = documented.example("low-precision.md", heading)
    assert reused_ranks.run(3, work) == [printed, "", ""]
