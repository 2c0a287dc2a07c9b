"""Sharded training gives what plain PyTorch gives."""

import copy
import functools
import pickle

import pytest
import ranks
import sharded
import torch
import zoo
from sharded import Model, Training
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler

from paceline import (
    Accelerator,
    ConfigurationError,
    DataError,
    DistributedType,
    FullyShardedDataParallelPlugin as Plugin,
    GradScalerKwargs,
    PacelineWarning,
    ParallelismConfig,
    UnsupportedError,
    set_seed,
)
from paceline.training.strategies import fsdp_units

PLUGINS = [
    {},
    {"auto_wrap_policy": "no_wrap", "reshard_after_forward": False},
    {"auto_wrap_policy": "size_based_wrap", "min_num_params": 50, "cpu_offload": True},
    {"auto_wrap_policy": lambda module, recurse, nonwrapped_numel: recurse or isinstance(module, nn.LayerNorm)},
    {"transformer_cls_names_to_wrap": "Block", "activation_checkpointing": True, "ignored_modules": r"blocks\.1\.up"},
    {"fsdp_version": 1, "sharding_strategy": "HYBRID_SHARD", "use_orig_params": False, "forward_prefetch": True},
]
LOOPS = [
    {},
    {"weighted": True, "clip": "value"},
    {"global_batch_size": 12, "length": 29, "clip": "largest"},
    {
        "global_batch_size": 12,
        "weighted": True,
        "kind": functools.partial(torch.optim.Adagrad, initial_accumulator_value=0.1),
    },
]


def assert_like_plain(results, loops):
    for number, loop in enumerate(loops):
        plain = Training(**{name: it for name, it in loop.items() if name != "global_batch_size"})
        want = plain.fit()
        for result in results:
            torch.testing.assert_close(result[number], (want, plain.norms), atol=1e-5, rtol=1e-5)


def trained(layout, **loop):
    training = Training(layout, **loop)
    return training.fit(), training.norms


def test_each_setting_of_the_plugin_matches_plain_pytorch():
    assert_like_plain(ranks.run(3, lambda: [trained(it) for it in PLUGINS]), [{}] * len(PLUGINS))


@pytest.mark.parametrize("layouts", [[(1, 3, 1), (1, 1, 3)], [(2, 2, 1), (1, 2, 2), (2, 1, 2)]], ids=str)
def test_accumulation_weights_and_clipping_match_plain_pytorch(layouts):
    def loops(layout):
        return LOOPS[2:] if layout == (2, 2, 1) else LOOPS  # 4 batches of 2 do not make 12.

    size = torch.Size(layouts[0]).numel()
    results = ranks.run(size, lambda: [trained(layout, **loop) for layout in layouts for loop in loops(layout)])
    assert_like_plain(results, [loop for layout in layouts for loop in loops(layout)])


def test_models_really_are_in_pieces_and_mixed_precision_gathers_them_in_its_type():
    def work():
        results = []
        for precision in ("bf16", "fp16"):
            training, seen = Training({}, mixed_precision=precision, kwargs_handlers=[GradScalerKwargs(256.0)]), set()
            training.model.blocks[1].up.register_forward_pre_hook(lambda it, _, seen=seen: seen.add(it.weight.dtype))
            results.append((training.fit(), seen, training.model.blocks[1].up.weight.to_local()))
        accelerator = Accelerator(mixed_precision="bf16", fsdp_plugin=Plugin())
        model = accelerator.prepare(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)))
        accelerator.backward(model(torch.rand(4, 3)).sum())
        assert (accelerator.distributed_type, accelerator.is_fsdp2) == (DistributedType.FSDP, True)
        return results

    want = Training().fit()
    for results in ranks.run(3, work):
        for (got, seen, part), dtype in zip(results, (torch.bfloat16, torch.float16), strict=True):
            torch.testing.assert_close(got, want, atol=5e-3, rtol=0)
            assert (seen, part.dtype, part.shape) == ({dtype}, torch.float32, (4, 7))


def test_overflow_in_one_shard_skips_the_step_on_every_rank():
    def work():
        accelerator, layer = Accelerator(mixed_precision="fp16", fsdp_plugin=Plugin()), nn.Linear(1, 3)
        model, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), 1.0))
        accelerator.backward((model(torch.ones(1)) * torch.tensor([1e-3, 1e-3, 10])).sum())
        optimizer.step()
        return optimizer.step_was_skipped, accelerator.scaler.get_scale()

    assert ranks.run(3, work) == [(True, 32768.0)] * 3


def test_only_the_main_process_needs_weights_and_the_optimizer_may_come_first_or_last():
    def work():
        accelerator = Accelerator(fsdp_plugin=Plugin(cpu_ram_efficient_loading=True))
        results = []
        for first in (True, False):
            set_seed(0)
            with torch.device("cpu" if accelerator.is_main_process else "meta"):
                model = Model()
            optimizer = torch.optim.SGD(model.parameters(), 1.0)
            if first:
                optimizer, model = accelerator.prepare(optimizer), accelerator.prepare(model)
            else:
                model, optimizer = accelerator.prepare(model), accelerator.prepare(optimizer)
            accelerator.backward(model(*sharded.data(4, False).tensors))
            optimizer.step()
            results.append(accelerator.get_state_dict(model))
        return results

    set_seed(0)
    model = Model()
    model(*sharded.data(4, False).tensors).backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    main, *others = ranks.run(3, work)
    torch.testing.assert_close(main, [model.state_dict()] * 2)
    assert main[0]["head.weight"] is main[0]["tokens.weight"] and others == [[{}, {}]] * 2


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts, self.scale = nn.ModuleList(nn.Linear(3, 3) for _ in range(4)), nn.Parameter(torch.tensor(2.0))

    def forward(self, number):
        return self.experts[number](torch.ones(3) * (number + 1)).sum() * self.scale


@pytest.mark.skipif(not hasattr(fsdp.FSDPModule, "set_reduce_scatter_unused_params"), reason="torch is too old")
def test_ranks_that_use_different_weights_get_the_right_gradients_or_an_error():
    def work():
        set_seed(0)
        accelerator = Accelerator(fsdp_plugin=Plugin())
        model = accelerator.prepare(Experts())
        accelerator.backward(model(accelerator.process_index))
        gradients = [it.grad.full_tensor() if hasattr(it.grad, "full_tensor") else it.grad for it in model.parameters()]
        accelerator = Accelerator(fsdp_plugin=Plugin(transformer_cls_names_to_wrap=["Linear"]))
        with pytest.raises(DataError, match="different parts of a sharded model"):
            accelerator.prepare(Experts()).requires_grad_(False)(accelerator.process_index)
        return gradients

    set_seed(0)
    model = Experts()
    (sum(map(model, range(3))) / 3).backward()
    torch.testing.assert_close(ranks.run(3, work), [[it.grad for it in model.parameters()]] * 3)


def test_loops_that_unfreeze_evaluate_first_reload_or_bypass_the_accelerator_match_plain_pytorch():
    def train(layout):
        accelerator = layout and Accelerator(**sharded.settings(layout))
        set_seed(0)
        model, (tokens, labels) = Model(), sharded.data(4, False).tensors
        model.gain = nn.Parameter(torch.tensor(1.0), requires_grad=False)
        start, optimizer = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), 0.1)
        model.loss = model.forward
        if accelerator:
            model, optimizer = accelerator.prepare(model, optimizer)
            fsdp.register_fsdp_forward_method(model, "loss")
            tokens, labels = (it.chunk(layout[1])[accelerator.data_parallel_rank] for it in (tokens, labels))
        with torch.inference_mode(layout != (1, 1, 2)), torch.no_grad():
            model(tokens, labels)
        for step in range(4):
            if step == 1:
                model.load_state_dict(start)
                model.requires_grad_()
            loss = (model.loss if step == 2 else model)(tokens, labels)
            accelerator.backward(loss) if accelerator and step < 3 else loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return sharded.weights(accelerator, model) if accelerator else model.state_dict()

    for results in ranks.run(2, lambda: [train((1, 2, 1)), train((1, 1, 2))]):
        torch.testing.assert_close(results, [train(None)] * 2)


def test_data_metrics_and_random_numbers_follow_the_data_parallel_rank():
    def work():
        accelerator = Accelerator(parallelism_config=ParallelismConfig(dp_shard_size=2, tp_size=2))
        batches = {}
        for kind in ("shuffled", "stream"):
            loader = zoo.prepare(accelerator, kind)
            rows = [(batch.tolist(), accelerator.gather_for_metrics(batch).tolist()) for batch in loader]
            assert sorted(zoo.ids(gathered for _, gathered in rows)) == list(range(zoo.N))
            batches[kind] = [own for own, _ in rows]
        model = Model(dropout=0.5)
        model.tp_plan = None
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        for block in model.blocks:
            parallelize_module(block, accelerator.torch_device_mesh["tp"], plan)
        model = accelerator.prepare(model)
        torch.seed()
        loss = model(*sharded.data(4, False).tensors).item()
        set_seed(5, device_specific=True)
        loader = accelerator.prepare(DataLoader([accelerator.process_index] * 4))
        for turn in range(2):
            if turn == accelerator.tensor_parallel_rank:
                with pytest.raises(DataError, match="have read different batches") if turn else torch.no_grad():
                    next(iter(loader))
            accelerator.wait_for_everyone()
        with pytest.raises(ConfigurationError, match="data_parallel_rank"):
            accelerator.prepare(DataLoader(range(8), sampler=DistributedSampler(range(8), 4, 3)))
        return accelerator.data_parallel_rank, torch.initial_seed(), batches, loss

    first, second, third, fourth = ranks.run(4, work)
    assert (first, third) == (second, fourth) and (first[:2], third[:2]) == ((0, 5), (1, 6))
    assert first[2]["shuffled"] != third[2]["shuffled"] and first[3] != third[3]


def tiny(name):
    import transformers

    torch.manual_seed(0)
    sizes = {
        "vocab_size": 24,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    if name == "llama":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return transformers.BertForMaskedLM(transformers.BertConfig(**sizes, **quiet))


def test_transformers_models_are_wrapped_by_their_own_list_and_train_like_plain_ones():
    def step(name, accelerator=None):
        model, tokens = tiny(name), torch.arange(12).view(2, 6)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model, optimizer = accelerator.prepare(model, optimizer) if accelerator else (model, optimizer)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        wrapped = [type(it).__name__ for it in model.modules() if isinstance(it, fsdp.FSDPModule)]
        return accelerator.get_state_dict(model) if accelerator else model.state_dict(), wrapped

    def generated(accelerator=None):
        import transformers

        torch.manual_seed(0)
        config = transformers.T5Config(vocab_size=24, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
        model = transformers.T5ForConditionalGeneration(config).eval()
        if accelerator:
            fsdp.register_fsdp_forward_method(accelerator.prepare(model), "generate")  # As Trainer does.
        return model.generate(
            torch.arange(2, 8)[None], max_new_tokens=3 + (accelerator.process_index if accelerator else 0)
        )

    def work():
        torch.testing.assert_close(generated(Accelerator(fsdp_plugin=Plugin()))[:, :4], generated())
        accelerators = [Accelerator(fsdp_plugin=Plugin(activation_checkpointing=True)) for _ in range(2)]
        accelerators.append(Accelerator(parallelism_config=ParallelismConfig(tp_size=2)))
        return list(map(step, ("llama", "bert", "llama"), accelerators))

    (llama, llama_units), (bert, bert_units), (split, _) = ranks.run(2, work)[0]
    torch.testing.assert_close([llama, bert, split], [step(it)[0] for it in ("llama", "bert", "llama")])
    assert llama_units == ["FSDPLlamaForCausalLM", *["FSDPLlamaDecoderLayer"] * 2]
    assert bert_units == ["FSDPBertForMaskedLM", *["FSDPBertLayer"] * 2]  # Its embeddings are tied to its head.


def test_activation_checkpointing_runs_each_block_twice():
    model, runs = Accelerator(fsdp_plugin=Plugin(activation_checkpointing=True)).prepare(Model()), []
    model.blocks[1].up.register_forward_pre_hook(lambda *_: runs.append(1))
    model(*sharded.data(4, False).tensors).backward()
    assert len(runs) == 2


def test_what_would_go_wrong_in_silence_is_refused():
    def work():
        accelerator = Accelerator(fsdp_plugin=Plugin())
        rank = accelerator.process_index
        with pytest.raises(ConfigurationError, match=r"different models: weight is .* on process 1"):
            accelerator.prepare(nn.Linear(2, 2 + rank))
        with pytest.raises(ConfigurationError, match="meta device on the main process"):
            accelerator.prepare(nn.Linear(2, 2, device="meta"))
        split = parallelize_module(nn.Linear(2, 2), accelerator.torch_device_mesh, ColwiseParallel())
        with pytest.raises(ConfigurationError, match=r"ParallelismConfig\(tp_size=2\)"):
            accelerator.prepare(split)
        layer, twin = nn.Linear(1, 2), nn.Linear(1, 2)
        twin.weight, forgotten = layer.weight, torch.optim.SGD(layer.parameters())
        model = accelerator.prepare(layer)
        with pytest.raises(ConfigurationError, match="shares weights"):
            accelerator.prepare(twin)
        with pytest.warns(PacelineWarning, match="it trains nothing"):
            accelerator.backward(model(torch.ones(1)).sum())
        with pytest.raises(ConfigurationError, match="every process"), accelerator.join_uneven_inputs([model]):
            pass
        accelerator.even_batches = False
        for batch in accelerator.prepare(DataLoader(torch.ones(1, 1))):
            with pytest.raises(DataError, match="even_batches=True"):
                model(batch)
        accelerator.prepare(forgotten)
        copied = pickle.loads(pickle.dumps(accelerator))
        with pytest.raises(ConfigurationError, match="cannot be copied"):
            copied.get_state_dict(copied._engine.prepared.models[0])
        with pytest.raises(ConfigurationError, match="need 4 processes, but the job has 2"):
            Accelerator(parallelism_config=ParallelismConfig(2, 2))

    ranks.run(2, work)
    with pytest.raises(ConfigurationError, match=r"reproducible=True cannot"):
        Accelerator(parallelism_config=ParallelismConfig(tp_size=2), global_batch_size=4, reproducible=True)


def test_settings_come_from_the_environment_unless_they_are_given(monkeypatch):
    variables = {
        "ACCELERATE_USE_FSDP": "true",
        "FSDP_VERSION": "1",
        "FSDP_SHARDING_STRATEGY": "2",
        "FSDP_OFFLOAD_PARAMS": "True",
        "FSDP_AUTO_WRAP_POLICY": "transformer_based_wrap",
        "FSDP_TRANSFORMER_CLS_TO_WRAP": "Block, Linear",
        "FSDP_STATE_DICT_TYPE": "FULL_STATE_DICT",
        "PARALLELISM_CONFIG_TP_SIZE": "4",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    plugin = Accelerator().state.fsdp_plugin
    assert (plugin.fsdp_version, plugin.reshard_after_forward) == (2, False)
    assert isinstance(plugin.cpu_offload, fsdp.CPUOffloadPolicy)
    assert plugin.state_dict_config == fsdp.FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
    plugin.set_state_dict_type("sharded_state_dict")
    assert plugin.state_dict_type == fsdp.StateDictType.SHARDED_STATE_DICT
    plugin.set_auto_wrap_policy(model := Model())
    assert [type(it).__name__ for it in fsdp_units.choose(model, plugin.auto_wrap_policy)] == [
        "Linear",
        "Linear",
        "Block",
    ] * 2
    assert Plugin(reshard_after_forward=True).reshard_after_forward is True
    assert ParallelismConfig(dp_shard_size=2).total_size == 8


@pytest.mark.parametrize(
    ("setting", "error", "text"),
    [
        ({"state_dict_type": "LOCAL_STATE_DICT"}, UnsupportedError, "LOCAL_STATE_DICT"),
        ({"backward_prefetch": fsdp.BackwardPrefetch.BACKWARD_POST}, UnsupportedError, "BACKWARD_POST"),
        ({"mixed_precision_policy": fsdp.MixedPrecision(buffer_dtype=torch.half)}, UnsupportedError, "buffer_dtype"),
        ({"state_dict_config": fsdp.FullStateDictConfig()}, UnsupportedError, "rank0_only"),
        ({"auto_wrap_policy": "transformer"}, ConfigurationError, "TRANSFORMER_BASED_WRAP"),
        ({"transformer_cls_names_to_wrap": ["Blok"]}, ConfigurationError, "Blok.*Block, Dropout, Embedding"),
    ],
)
def test_settings_that_cannot_be_kept_are_refused_by_name(setting, error, text):
    with pytest.raises(error, match=text):
        Plugin(**setting).set_auto_wrap_policy(Model())
