"""Tiny jobs for transformers' and trl's trainers, and faults for them. They import those late, as `clients` does."""

import functools
import os
import signal
import warnings
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils.data import IterableDataset

import paceline.compat

FSDP = {"fsdp": True, "fsdp_config": {"state_dict_type": "FULL_STATE_DICT"}}
SHARDS = {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}
ROWS = 43


def tokens(row):
    """A row's first token is its number, plus 2."""
    return [row + 2, *(2 + (7 * row + 3 * place) % 60 for place in range(2 + row % 4))]


class Stream(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = torch.randperm(ROWS, generator=torch.Generator().manual_seed(self.epoch))
        return ({"input_ids": tokens(row)} for row in order.tolist())


def collate(samples, padded_to=1):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(sample["input_ids"]) for sample in samples], batch_first=True)
    ids = torch.nn.functional.pad(ids, (0, -ids.shape[1] % padded_to))
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.where(ids > 0, -100)}


def network(dropout):
    import transformers

    transformers.set_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, attention_dropout=dropout, **sizes))


def tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(64)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")


def text(numbers):
    return "".join(f"{number} " for number in numbers)


def build(folder, kind="rows", dropout=0.1, subclass=None, dtype=torch.float32, padded_to=1, **arguments):
    paceline.compat.activate()
    import datasets
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    model = network(dropout).to(dtype)
    defaults = {"max_steps": 9, "save_steps": 100, "logging_steps": 3, "learning_rate": 1e-2, "warmup_steps": 2}
    defaults |= {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "use_cpu": True, "bf16": False}
    arguments = {"output_dir": str(folder), "report_to": [], "disable_tqdm": True} | defaults | arguments
    rows = [{"input_ids": tokens(row)} for row in range(ROWS)]
    if kind == "sft":
        import trl

        data = datasets.Dataset.from_list([{"text": text(tokens(row))} for row in range(ROWS)])
        return trl.SFTTrainer(model, trl.SFTConfig(**arguments), None, data, data.take(7), tokenizer())
    if kind == "dpo":
        import trl

        pairs = [{"prompt": text(tokens(row)), "chosen": "5 6 ", "rejected": text([row + 9])} for row in range(ROWS)]
        settings = trl.DPOConfig(**arguments)
        data = datasets.Dataset.from_list(pairs)
        return trl.DPOTrainer(model, network(0), settings, train_dataset=data, processing_class=tokenizer())
    if kind == "grpo":
        import trl

        def reward(completions, **_):
            return [float(sum(map(ord, completion)) % 7) for completion in completions]

        settings = trl.GRPOConfig(num_generations=2, num_iterations=2, max_completion_length=3, **arguments)
        data = datasets.Dataset.from_list([{"prompt": text(tokens(row))} for row in range(ROWS)])
        return trl.GRPOTrainer(model, reward, settings, train_dataset=data, processing_class=tokenizer())
    if kind == "lora":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=dropout))
    data = {"stream": Stream(), "table stream": datasets.Dataset.from_list(rows).to_iterable_dataset(2)}.get(kind, rows)
    data = Countdown() if kind == "stateful stream" else data
    callbacks = [transformers.EarlyStoppingCallback(2)] if kind == "impatient" else []
    settings = transformers.TrainingArguments(**arguments)
    kind = subclass(transformers.Trainer) if subclass else transformers.Trainer
    collator = functools.partial(collate, padded_to=padded_to)
    metrics = score if padded_to > 1 else None
    return kind(model, settings, collator, data, rows[:7], callbacks=callbacks, compute_metrics=metrics)


def score(results):
    """It depends on each logit that has a label, and on its place."""
    logits = torch.tensor(results.predictions)
    places = torch.arange(logits.shape[1]) * torch.tensor(results.label_ids >= 0)
    return {"score": (logits.abs().sum(-1) * places).sum().item()}


def at_step(step, action):
    import transformers

    class AtStep(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == step:
                action(args)

    return AtStep()


def signal_last_rank(args):
    if args.process_index == args.world_size - 1:
        signal.raise_signal(signal.SIGUSR1)


def die_in_the_next_save(args):
    from paceline.compat.trainer import folders

    folders.seal = lambda path: os.kill(os.getpid(), signal.SIGKILL)


class Countdown(IterableDataset):
    """A stream with a state, which counts what is read of it."""

    place = reads = 0

    def __iter__(self):
        while self.place < ROWS:
            self.place += 1
            self.reads += 1
            yield {"input_ids": tokens(self.place - 1)}
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def run(folder, resume=None, fault=None, env=None, **settings):
    """Train, and return what came of it. `fault` is a step and what to do at its end."""
    with mock.patch.dict(os.environ, env or {}):
        return _train(build(folder, **settings), resume, fault)


def _train(trainer, resume, fault):
    if fault:
        trainer.add_callback(at_step(*fault))
    seen = {}
    stock_step = trainer.training_step

    def training_step(model, inputs, *args):
        ids = inputs["input_ids"] if "input_ids" in inputs else inputs["prompt_input_ids"].repeat(2, 1)  # Older trl.
        seen.setdefault(trainer.state.global_step, []).extend((ids[:, 0] - 2).tolist())
        return stock_step(model, inputs, *args)

    if not hasattr(trainer, "reward_funcs"):  # GRPO's batches are prompts, not tokens.
        trainer.training_step = training_step
    code = 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", paceline.PacelineWarning)
        try:
            trainer.train(resume)
        except SystemExit as ending:
            code = ending.code
    parameters = [one.full_tensor() if hasattr(one, "full_tensor") else one for one in trainer.model.parameters()]
    return SimpleNamespace(
        code=code,
        step=trainer.state.global_step,
        weights=torch.cat([parameter.detach().flatten() for parameter in parameters]).cpu(),
        seen=seen,
        logs=[entry for entry in trainer.state.log_history if "loss" in entry],
        history=trainer.state.log_history,
        reads=getattr(trainer.train_dataset, "reads", None),
        best=trainer.state.best_model_checkpoint,
        warnings=[str(one.message) for one in caught if issubclass(one.category, paceline.PacelineWarning)],
    )
