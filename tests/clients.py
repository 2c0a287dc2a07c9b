"""Real clients at work. They import `accelerate` late, so that a test can first decide whose it is."""

import os
import pickle

import numpy as np
import torch
from torch.utils.data import IterableDataset


def rows(count, seed=0):
    tokens = torch.randint(1, 32, (count, 6), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": it, "labels": int(it[0] > 15)} for it in tokens]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows(120))


def trainer(folder, seed=0, dropout=0.1, stream=False, lora=False, **arguments):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0 if lora else seed)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(
        vocab_size=32, hidden_dropout_prob=dropout, attention_probs_dropout_prob=0, **sizes
    )
    model = transformers.BertForSequenceClassification(config)
    if lora:
        import peft

        transformers.set_seed(seed)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2, lora_dropout=dropout))
    defaults = {"max_steps": 6, "save_steps": 4, "logging_steps": 1, "learning_rate": 1e-2, "use_cpu": True}
    batches = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "gradient_accumulation_steps": 2}
    settings = transformers.TrainingArguments(
        str(folder), report_to=[], disable_tqdm=True, **defaults | batches | arguments
    )
    return transformers.Trainer(
        model, settings, train_dataset=Stream() if stream else rows(44), eval_dataset=rows(13, 1)
    )


def weights(model):
    return [
        (it.full_tensor() if hasattr(it, "full_tensor") else it).detach().to("cpu", copy=True)
        for it in model.state_dict().values()
    ]


def losses(folder, **settings):
    job = trainer(folder, dropout=0.0, save_strategy="no", **settings)
    job.train()
    return [entry["loss"] for entry in job.state.log_history if "loss" in entry], job.evaluate()["eval_loss"]


def check_resume(folder, **settings):
    whole = trainer(folder / "whole", **settings)
    start = weights(whole.model)
    whole.train()
    resumed = trainer(folder / "resumed", seed=1, **settings)
    resumed.train(str(folder / "whole/checkpoint-4"))
    end = weights(resumed.model)
    assert resumed.model.device.type == ("cpu" if resumed.args.use_cpu else "cuda")
    torch.testing.assert_close(end, weights(whole.model), atol=0, rtol=0)
    assert not all(map(torch.equal, start, end))
    got = torch.as_tensor(resumed.predict(rows(13, 1)).predictions)
    tokens = torch.stack([it["input_ids"] for it in rows(13, 1)])
    with torch.no_grad():
        torch.testing.assert_close(got, resumed.model.eval()(tokens.to(resumed.args.device)).logits.cpu())
    return end


def rebalanced_rows(folder):
    data = [{"input_ids": [1 + row] * (2 + row % 5), "labels": 0} for row in range(16)]
    job = trainer(folder, train_sampling_strategy="batch_rebalance")
    job.train_dataset, job.data_collator = data, lambda samples: {"rows": [it["input_ids"][0] - 1 for it in samples]}
    loader = job.get_train_dataloader()
    return [row for batch in loader for row in batch["rows"]], len(loader)


def merged_lora_logits(folder):
    """From a base in memory, from one on the disk, and from that one merged."""
    import peft
    import transformers

    os.chdir(folder)  # peft writes its copy of the offloaded weights under a path that it makes relative.
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    base, tokens = (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)),
        torch.arange(8)[None],
    )
    base.save_pretrained(folder / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False))
    model.save_pretrained(folder / "adapter")
    device_map = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "model.layers.0"), "cpu")
    device_map |= {"model.layers.1": "disk", "lm_head": "disk"}
    spread = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "base", device_map=device_map, offload_folder=folder / "a"
    )
    assert spread.lm_head.weight.is_meta
    spread = peft.PeftModel.from_pretrained(spread, folder / "adapter", offload_folder=folder / "b")
    with torch.no_grad():
        logits = [model(tokens).logits, spread(tokens).logits, (merged := spread.merge_and_unload())(tokens).logits]
        merged.save_pretrained(folder / "merged")
        return [*logits, transformers.AutoModelForCausalLM.from_pretrained(folder / "merged")(tokens).logits]


def table(count=37):
    inputs = np.random.default_rng(0).normal(size=(count, 4)).astype(np.float32)
    return inputs, (inputs.sum(1) > 0).astype(np.int64)


def check_skorch(accelerator):
    """Returns a pickled net, with what it predicts."""
    from sklearn.model_selection import GridSearchCV
    from skorch_net import Net

    inputs, labels = table()
    net = Net(
        torch.nn.Linear,
        accelerator=accelerator,
        module__in_features=4,
        module__out_features=2,
        criterion=torch.nn.CrossEntropyLoss,
        max_epochs=3,
        lr=0.5,
        batch_size=8,
        train_split=None,
        verbose=0,
    )
    search = GridSearchCV(net, {"lr": [0.0, 0.5]}, cv=2, scoring="accuracy").fit(*table(64))
    assert search.best_params_ == {"lr": 0.5}
    before = pickle.loads(pickle.dumps(net.fit(inputs, labels))).predict_proba(inputs)
    copied = pickle.loads(pickle.dumps(net)).partial_fit(inputs, labels)
    np.testing.assert_allclose(
        copied.predict_proba(inputs), net.partial_fit(inputs, labels).predict_proba(inputs), atol=1e-6
    )
    layer = accelerator.unwrap_model(net.module_)
    want = layer(torch.from_numpy(inputs)).softmax(1).detach().numpy()
    assert not np.allclose(before, want) and (want.argmax(1) == labels).mean() > 0.85
    torch.testing.assert_close(*accelerator.gather(layer.weight[None]), atol=0, rtol=0)
    return pickle.dumps(net), want
