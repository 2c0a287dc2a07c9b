"""Training on split sequences gives what one process gives on whole ones."""

import contextlib
import functools
import itertools

import documented
import old_torch
import pytest
import ranks
import sharded
import torch
import trainers
from torch import nn
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from paceline import (
    Accelerator,
    ConfigurationError,
    ConfigurationWarning,
    DataError,
    FullyShardedDataParallelPlugin as Plugin,
    ParallelismConfig,
    ResumeError,
    TrainingWarning,
    UnsupportedError,
    set_seed,
)

LENGTH = 12
CLOSE = {"atol": 1e-5, "rtol": 1e-5, "check_device": False}


class Block(nn.Module):
    """Twelve heads of queries share two of keys."""

    def __init__(self, dropout):
        super().__init__()
        self.query, self.pair, self.out = nn.Linear(8, 24), nn.Linear(8, 8), nn.Linear(24, 8)
        self.up, self.down, self.dropout = nn.Linear(8, 6), nn.Linear(6, 8), dropout

    def forward(self, hidden):
        parts = self.query(hidden), *self.pair(hidden).chunk(2, -1)
        heads = [part.unflatten(-1, (-1, 2)).transpose(1, 2) for part in parts]
        mixed = scaled_dot_product_attention(*heads, None, self.dropout, is_causal=True, enable_gqa=True)
        hidden = hidden + self.out(mixed.transpose(1, 2).flatten(2))
        return hidden + self.down(self.up(hidden).tanh())


class Model(nn.Module):
    _no_split_modules = ("Block",)
    tp_plan = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}  # noqa: RUF012

    def __init__(self, reentrant=None, dropout=0.0):
        super().__init__()
        self.tokens, self.positions, self.head = nn.Embedding(11, 8), nn.Embedding(LENGTH, 8), nn.Linear(8, 11)
        self.blocks, self.reentrant = nn.ModuleList([Block(dropout), Block(dropout)]), reentrant

    def forward(self, tokens, positions):
        hidden = self.tokens(tokens) + self.positions(positions)
        for block in self.blocks:
            is_plain = self.reentrant is None
            hidden = block(hidden) if is_plain else checkpoint(block, hidden, use_reentrant=self.reentrant)
        return self.head(hidden)


def data():
    generator = torch.Generator().manual_seed(1)
    tokens, labels = torch.randint(11, (2, 14, LENGTH), generator=generator)
    labels[torch.rand(labels.shape, generator=generator) < 0.3] = -100
    labels[:4, :6] = -100  # The first stretches have nothing to learn from, and their mean is NaN.
    return TensorDataset(tokens, labels)


def train(config=None, plugin=None, model=None, seed=0, pause=lambda accelerator: None, **settings):
    """Updates of 8 and 6 samples. Without a config it is plain PyTorch."""
    set_seed(seed)
    model = Model(**model or {})
    optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.5)
    loader = DataLoader(data(), 2 if config else 8)
    accelerator = None
    if config:
        config = ParallelismConfig(**config)
        plugin = None if plugin is None else Plugin(**plugin)
        accelerator = Accelerator(parallelism_config=config, fsdp_plugin=plugin, global_batch_size=8, **settings)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        is_cut = bool(plugin) or config.dp_shard_enabled or config.tp_enabled
        assert hasattr(next(model.parameters()), "full_tensor") == is_cut
        if accelerator.project_dir:
            accelerator.resume()
    tools = accelerator or nn.utils
    for tokens, labels in loader:
        positions = torch.arange(LENGTH, device=tokens.device)
        with contextlib.ExitStack() as stack:
            if accelerator:
                stack.enter_context(accelerator.accumulate(model))
                stack.enter_context(accelerator.maybe_context_parallel([tokens, labels, positions], [1, -1, 0]))
            losses = functional.cross_entropy(model(tokens, positions).transpose(1, 2), labels, reduction="none")
            loss = (losses * (labels >= 0)).sum() / (count := (labels >= 0).sum())
            accelerator.backward(loss, weight=count) if accelerator else loss.backward()
            tools.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
            optimizer.zero_grad()
        assert tokens.shape[1] == len(positions) == LENGTH
        pause(accelerator)
    if not accelerator:
        return dict(model.state_dict())
    accelerator.end_training()
    return dict(sharded.weights(accelerator, model))


LAYOUTS = {
    3: [
        {"config": {"cp_size": 3}},
        {"config": {"sp_size": 3}, "plugin": {"activation_checkpointing": True}},
        {"config": {"cp_size": 3}, "model": {"reentrant": True}},
        {"config": {"cp_size": 3}, "dynamo_backend": "eager"},
    ],
    4: [
        {"config": {"cp_size": 4}, "plugin": {}},
        {"config": {"cp_size": 2, "dp_shard_size": 2}, "model": {"reentrant": False}},
        {"config": {"cp_size": 2, "dp_replicate_size": 2}},
        {"config": {"cp_size": 2, "dp_replicate_size": 2}, "plugin": {}},
        {"config": {"cp_size": 2, "tp_size": 2}},
    ],
}


@pytest.mark.parametrize(("size", "layout"), [(size, one) for size, row in LAYOUTS.items() for one in row], ids=str)
def test_split_sequences_train_like_whole_ones(reused_ranks, size, layout):
    torch.testing.assert_close(reused_ranks.run(size, functools.partial(train, **layout)), [train()] * size, **CLOSE)


def test_run_resumes_bit_for_bit_after_any_batch_and_between_updates_on_another_layout(reused_ranks, tmp_path):
    def work(layout, folder):
        numbers = itertools.count()

        def save(accelerator):
            accelerator.save_state(folder / str(next(numbers)) / "saved")

        whole = train(**layout, pause=save)
        for saved in sorted(folder.iterdir()):
            torch.testing.assert_close(train(**layout, seed=1, project_dir=saved), whole, atol=0, rtol=0)

    noisy = {"config": {"cp_size": 2, "dp_shard_size": 2}, "model": {"dropout": 0.2}, "mixed_precision": "bf16"}
    reused_ranks.run(4, work, noisy, tmp_path / "noisy")
    reused_ranks.run(3, work, {"config": {"cp_size": 3}}, tmp_path / "quiet")

    def resized():
        with pytest.raises(ResumeError, match=r"inside an accumulation window, on 1 x 3 \(3 to a sequence"):
            train(**LAYOUTS[4][1], project_dir=tmp_path / "quiet/2")
        return train(**LAYOUTS[4][1], seed=1, project_dir=tmp_path / "quiet/3")

    torch.testing.assert_close(reused_ranks.run(4, resized), [train()] * 4, **CLOSE)


@old_torch.skips("torch's attention layers cannot be split")
def test_attention_takes_masks_that_are_whole_or_split_and_torchs_layers(reused_ranks):
    def work():
        accelerator = Accelerator(parallelism_config=ParallelismConfig(cp_size=3))
        rank = accelerator.process_index
        torch.manual_seed(0)
        inputs = torch.randn(3, 2, 6, LENGTH, 5)
        bias = torch.randn(6, LENGTH, LENGTH)
        padding = torch.rand(2, 1, 1, LENGTH) < 0.7
        for mask, dimension in [(bias, None), (bias, 1), (bias > -1, 2), (padding, 3), (padding, None)]:
            want = scaled_dot_product_attention(*inputs, mask, scale=0.3).chunk(3, 2)[rank]
            buffers, dimensions = ([inputs], [3]) if dimension is None else ([inputs, mask], [3, dimension])
            with accelerator.maybe_context_parallel(buffers, dimensions):
                got = scaled_dot_product_attention(inputs[0], inputs[1], value=inputs[2], attn_mask=mask, scale=0.3)
            torch.testing.assert_close(got, want, **CLOSE)
        layer = nn.TransformerEncoderLayer(18, 3, 8, 0.0, batch_first=True)
        hidden, is_padding = torch.randn(2, LENGTH, 18), ~padding[:, 0, 0]
        whole = layer(hidden, src_key_padding_mask=is_padding)
        want = torch.autograd.grad(whole.sin().sum(), layer.parameters())
        with accelerator.maybe_context_parallel([hidden, is_padding], [1, 1], {hidden}):
            stretch = checkpoint(layer, hidden, src_key_padding_mask=is_padding, use_reentrant=False)
            got = torch.autograd.grad(stretch.sin().sum(), list(layer.parameters()))
            assert accelerator.gather_for_metrics(torch.tensor(rank)).tolist() == [0, 1, 2]
        torch.testing.assert_close(accelerator.reduce(got), want, **CLOSE)
        assert (hidden.shape[1], is_padding.shape[1]) == (4, LENGTH)

    reused_ranks.run(3, work)


def language_model(kind, **config):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 24, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 6}
    if kind == "gpt2":
        config |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"], 0)
    elif kind == "bert":
        config |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "intermediate_size": 8}
    else:
        config |= {"num_key_value_heads": 2, "intermediate_size": 8}
    loader = transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    return loader.from_config(transformers.AutoConfig.for_model(kind, **sizes, **config, initializer_range=0.2))


def text_batch(form):
    tokens = torch.randint(24, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    places = torch.arange(LENGTH).expand(2, -1)
    masks = {"right": places < torch.tensor([[7], [12]]), "left": places >= torch.tensor([[5], [1]])}
    batch = {"input_ids": tokens, "labels": tokens}
    if form in masks:
        batch |= {"attention_mask": masks[form].long(), "labels": tokens.where(masks[form], -100)}
    if form != "bare":
        batch["position_ids"] = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 0, 1]] * 2) if form == "packed" else places
    return batch


TEXTS = [
    ("llama", "bare", {}),
    ("llama", "right", {}),
    ("llama", "packed", {"use_cache": False}),
    ("mistral", "left", {"sliding_window": 6}),
    ("gpt2", "right", {}),
    ("bert", "right", {}),
]


def gradients_of_text(kind, form, config, plugin=None):
    model, batch = language_model(kind, **config), text_batch(form)
    model(**batch).loss.backward()
    want = [parameter.grad for parameter in model.parameters()]
    accelerator = Accelerator(parallelism_config=ParallelismConfig(cp_size=3), fsdp_plugin=plugin and Plugin())
    model = language_model(kind, **config)
    if plugin:
        model.gradient_checkpointing_enable()
    model = accelerator.prepare(model.train())
    batch = {name: tensor.to(accelerator.device) for name, tensor in batch.items()}
    if kind != "bert":
        batch["shift_labels"] = functional.pad(batch["labels"], (0, 1), value=-100)[:, 1:]
    with accelerator.maybe_context_parallel(list(batch.values()), [1] * len(batch)):
        accelerator.backward(model(**batch).loss, weight=(batch.get("shift_labels", batch["labels"]) >= 0).sum())
    got = [parameter.grad.full_tensor() if plugin else parameter.grad for parameter in model.parameters()]
    torch.testing.assert_close(got, want, **CLOSE)


@pytest.mark.parametrize(("kind", "form", "config"), TEXTS, ids=str)
def test_transformers_models_keep_their_masks_and_positions(reused_ranks, kind, form, config):
    for plugin in (None, True):
        reused_ranks.run(3, gradients_of_text, kind, form, config, plugin)


def test_padding_at_the_end_needs_no_mask_unless_it_has_labels(reused_ranks):
    def work():
        accelerator = Accelerator(parallelism_config=ParallelismConfig(cp_size=3))
        model, masks = accelerator.prepare(language_model("llama")), []
        layer = accelerator.unwrap_model(model).model.layers[0]
        layer.register_forward_pre_hook(lambda *call: masks.append(call[2]["attention_mask"]), with_kwargs=True)
        batch = text_batch("right")
        for labels in (batch["labels"], batch["input_ids"]):
            batch["shift_labels"] = functional.pad(labels, (0, 1), value=-100)[:, 1:]
            with accelerator.maybe_context_parallel(list(batch.values()), [1] * len(batch)):
                accelerator.backward(model(**batch).loss, weight=1)
        assert masks[0] is None and masks[1].shape == (2, 1, LENGTH, LENGTH)

    reused_ranks.run(3, work)


def test_what_would_see_only_a_stretch_is_refused(reused_ranks):
    class Mixing(nn.Module):
        def __init__(self, mix):
            super().__init__()
            self.gain, self.mix = nn.Parameter(torch.ones(LENGTH, 5)), mix

        def forward(self, hidden):
            return self.mix(hidden * self.gain[0], self.gain).sum()

    def attend(hidden, heads=3, **options):
        return scaled_dot_product_attention(*[hidden[:, None].expand(-1, heads, -1, -1)] * 3, **options)

    def step(mix, length=LENGTH, is_inside=True):
        accelerator = Accelerator(parallelism_config=ParallelismConfig(cp_size=3))
        model, hidden = accelerator.prepare(Mixing(mix)), torch.ones(2, length, 5)
        with accelerator.maybe_context_parallel([hidden], [1]):
            loss = model(hidden)
            if is_inside:
                return accelerator.backward(loss)
        accelerator.backward(loss)

    def work():
        refused = {
            "4 heads among 3 processes": lambda hidden, _: attend(hidden, 4),
            r"queries of shape \(2, 3, 3, 5\).* has 4 tokens": lambda hidden, _: attend(hidden[:, 1:]),
            "covers only this process's stretch": lambda hidden, _: attend(hidden, attn_mask=torch.ones(4, 4)),
            "has not called scaled_dot_product_attention": lambda hidden, _: hidden,
            "softmax works along": lambda hidden, _: (hidden @ hidden.mT).softmax(-1),
            "conv1d works along": lambda hidden, _: nn.Conv1d(5, 5, 3)(functional.pad(hidden.mT, (2, 0))),
            "conv1d works along the": lambda hidden, _: functional.conv1d(hidden.mT, weight=torch.ones(5, 5, 2)),
            "batch_norm works along": lambda hidden, _: nn.BatchNorm1d(5)(hidden.mT),
            "lstm works along": lambda hidden, _: nn.LSTM(5, 5, batch_first=True)(hidden),
            "need_weights=False": lambda hidden, _: nn.MultiheadAttention(5, 1, batch_first=True)(*[hidden] * 3),
        }
        if old_torch.IS_OLD:
            refused["needs torch 2.13"] = refused.pop("need_weights=False")
        for message, mix in refused.items():
            with pytest.raises(ConfigurationError, match=message):
                step(mix)
        with pytest.raises(DataError, match=r"13 tokens, which 3 processes cannot split .* Pad it to 15"):
            step(None, length=13)
        with pytest.raises(ConfigurationError, match=r"Call backward\(\) inside the block"):
            step(lambda hidden, _: attend(hidden), is_inside=False)
        accelerator = Accelerator(parallelism_config=ParallelismConfig(cp_size=3))
        rank = accelerator.process_index
        step(lambda hidden, table: attend(hidden + table[torch.arange(4) + 4 * rank]))
        for positions in (slice(4), None):
            with pytest.warns(TrainingWarning, match="its positions") if rank else contextlib.nullcontext():
                step(lambda hidden, table, at=positions: attend(hidden + table[at or torch.arange(4)]))
        suspected = [
            ("shifts the sequence", lambda hidden: hidden[..., :-1, :]),
            ("first or last token", lambda hidden: hidden[:, 0]),
            ("calls mean along", lambda hidden: hidden.mean(1)),
            ("calls cumsum along", lambda hidden: torch.cumsum(hidden, dim=-2)),
            ("calls roll along", lambda hidden: hidden.roll(1, 1)),
        ]
        for message, mix in suspected:
            with pytest.warns(TrainingWarning, match=message):
                step(lambda hidden, _, mix=mix: mix(attend(hidden)[:, 0]))
        step(lambda hidden, _: attend(hidden).mean(1)[..., 1:].cumsum(-1).sum(-1).mean(1))
        with pytest.warns(ConfigurationWarning, match="all compute the whole of it"):
            accelerator.backward(accelerator.prepare(nn.Linear(1, 1))(torch.ones(1)).sum())
        with pytest.raises(DataError, match="different buffers"):
            accelerator.maybe_context_parallel([torch.full([6], rank)], [0]).__enter__()
        ones = torch.ones(6, 6)
        invalid = [
            ([ones], []),
            (ones, [0]),
            ([ones], [2]),
            ([1], [0]),
            ([ones] * 2, [0, 1]),
            ([nn.Parameter(ones)], [0]),
        ]
        for arguments in invalid:
            with pytest.raises(ConfigurationError, match="buffer"):
                accelerator.maybe_context_parallel(*arguments).__enter__()

    reused_ranks.run(3, work)
    with pytest.raises(ConfigurationError, match="Give one of them"):
        ParallelismConfig(cp_size=2, sp_size=2)
    with pytest.raises(ConfigurationError, match="cannot split layers or sequences"):
        Accelerator(parallelism_config=ParallelismConfig(cp_size=2), global_batch_size=2, reproducible=True)
    with Accelerator().maybe_context_parallel([tokens := torch.ones(7)], [0]):
        assert len(tokens) == 7


def test_what_a_transformers_model_would_get_wrong_is_refused(reused_ranks):
    def call(model, **batch):
        accelerator = Accelerator(parallelism_config=ParallelismConfig(cp_size=3))
        model = accelerator.prepare(model)
        with accelerator.maybe_context_parallel(list(batch.values()), [1] * len(batch)):
            model(**batch)

    def work():
        tokens = text_batch("bare")["input_ids"]
        llama = language_model("llama")
        masks = vars(pytest.importorskip("transformers.masking_utils"))
        before = dict(masks), masks["ALL_MASK_ATTENTION_FUNCTIONS"]["sdpa"]
        with pytest.raises(ConfigurationError, match="Pass shift_labels"):
            call(llama, input_ids=tokens, labels=tokens)
        with pytest.raises(ConfigurationError, match="Pass position_ids"):
            call(language_model("gpt2"), input_ids=tokens)
        llama.loss_function = lambda logits, **_: logits.sum()
        with pytest.raises(UnsupportedError, match="ignores shift_labels"):
            call(llama, input_ids=tokens, labels=tokens, shift_labels=tokens.clone())
        with pytest.raises(UnsupportedError, match="'dynamic' depend on the last position"):
            call(language_model("llama", rope_scaling={"rope_type": "dynamic", "factor": 2.0}), input_ids=tokens)
        auto = pytest.importorskip("transformers").AutoModelForSequenceClassification
        with pytest.raises(UnsupportedError, match="one answer for a whole sequence"):
            call(auto.from_config(language_model("llama", pad_token_id=0).config), input_ids=tokens)
        bart = language_model("bart", decoder_layers=1, decoder_attention_heads=6, decoder_ffn_dim=8)
        with pytest.raises(UnsupportedError, match="ignores position_ids"):
            call(bart, input_ids=tokens, position_ids=torch.arange(LENGTH)[None])
        faults = {
            "layers of the type 'linear_attention'": {"layer_types": ["full_attention", "linear_attention"]},
            "attn_temperature_tuning": {"attn_temperature_tuning": True, "floor_scale": LENGTH},
            "Pass decoder_input_ids": {"is_encoder_decoder": True},
        }
        for message, config in faults.items():
            model = language_model("llama")
            model.config.update(config)
            with pytest.raises((UnsupportedError, ConfigurationError), match=message):
                call(model, input_ids=tokens)
        llama.set_attn_implementation("eager")
        with pytest.raises(ConfigurationError, match="attn_implementation='sdpa'"):
            call(llama, input_ids=tokens)
        assert (masks, masks["ALL_MASK_ATTENTION_FUNCTIONS"]["sdpa"]) == before

    reused_ranks.run(3, work)


def trainer_run(folder, resume=None, sizes=None, **settings):
    defaults = {"dropout": 0.0, "optim": "sgd", "learning_rate": 0.3, "max_steps": 4, "save_steps": 2}
    defaults |= {"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 4, "padded_to": 4}
    config = sizes and ParallelismConfig(**sizes)
    return trainers.run(folder, resume, parallelism_config=config, **defaults | settings)


def assert_same_training(got, want):
    torch.testing.assert_close(got.weights, want.weights, **CLOSE)
    assert not got.warnings
    for ours, theirs in zip(got.history, want.history, strict=True):
        shared = [key for key in theirs if key.endswith(("loss", "grad_norm", "entropy", "num_tokens", "score"))]
        shared = [key for key in shared if key != "train_loss"]  # A resumed call's covers only its own steps.
        assert {key: ours[key] for key in shared} == pytest.approx({key: theirs[key] for key in shared}, 1e-4)


@pytest.mark.parametrize(
    ("sizes", "settings"),
    [({"cp_size": 2}, {}), ({"sp_size": 2}, {"kind": "sft", "pad_to_multiple_of": 4}), ({"cp_size": 2}, trainers.FSDP)],
    ids=["cp", "sp with trl", "cp with fsdp"],
)
def test_trainer_trains_evaluates_and_resumes_as_on_one_process(reused_ranks, tmp_path, sizes, settings):
    def on(size, *args, **more):
        return reused_ranks.run(size, functools.partial(trainer_run, *args, **more))[0]

    whole = on(1, tmp_path / "whole", **{} if "fsdp" in settings else settings)
    split = on(2, tmp_path / "split", None, sizes, **settings)
    assert_same_training(split, whole)
    saved = str(tmp_path / "split/checkpoint-2")
    assert torch.equal(on(2, tmp_path / "resumed", saved, sizes, **settings).weights, split.weights)
    if "fsdp" in settings:
        sizes = sizes | {"dp_shard_size": 2}
        resized = on(4, tmp_path / "resized", saved, sizes, eval_strategy="no", **settings)
        torch.testing.assert_close(resized.weights, whole.weights, **CLOSE)


def test_trainer_whose_loss_does_not_add_up_is_refused(reused_ranks, tmp_path):
    def with_own_loss(base):
        class OwnLoss(base):
            def compute_loss(self, model, inputs, **_):
                return functional.cross_entropy(model(**inputs).logits[:, :-1].mT, inputs["labels"][:, 1:])

        return OwnLoss

    def work():
        refused = {
            "label smoothing": {"label_smoothing_factor": 0.1},
            "uses the batch's labels": {"subclass": with_own_loss},
            "batches have no labels": {"kind": "dpo", "pad_to_multiple_of": 4, "eval_strategy": "no"},
        }
        for message, settings in refused.items():
            with pytest.raises(ConfigurationError, match=message):
                trainer_run(tmp_path, None, {"cp_size": 2}, **settings)
        with pytest.raises(DataError, match="pad_to_multiple_of"):
            trainer_run(tmp_path, None, {"cp_size": 2}, padded_to=7)

    reused_ranks.run(2, work)


def test_documented_example_runs(reused_ranks):
    code, output = documented.example("long-sequences.md", "Long sequences")
    assert [reused_ranks.run(size, documented.printed_by, code)[0] for size in (1, 2)] == [output] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS[3][:3], ids=str)
def test_split_sequences_train_like_whole_ones_over_nccl(layout):
    got = ranks.on_gpus(lambda: {name: one.cpu() for name, one in train(**layout).items()})
    torch.testing.assert_close(got, [train()] * 3, atol=1e-4, rtol=1e-3)
