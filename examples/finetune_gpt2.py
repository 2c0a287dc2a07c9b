"""Fine-tune a language model on a text file, sharded over the processes. Run it again to go on after a kill.

paceline launch --num_processes 2 examples/finetune_gpt2.py book.txt --project_dir run

It needs transformers, and downloads distilbert/distilgpt2.
"""

import argparse
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from paceline import Accelerator, FullyShardedDataParallelPlugin, set_seed

GLOBAL_BATCH = 8


@torch.no_grad()
def perplexity(accelerator: Accelerator, model: torch.nn.Module, loader: DataLoader) -> float:
    model.eval()
    losses = []
    for (tokens,) in loader:
        logits = model(tokens).logits[:, :-1].transpose(1, 2)
        each = torch.nn.functional.cross_entropy(logits, tokens[:, 1:], reduction="none").mean(1)
        losses.append(accelerator.gather_for_metrics(each))
    model.train()
    return torch.cat(losses).mean().exp().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--project_dir", type=Path, default=Path("run"))
    parser.add_argument("--updates", type=int, default=100)
    parser.add_argument("--context", type=int, default=64)
    options = parser.parse_args()

    # The plugin wraps the layers that the model lists. The launcher's --fsdp_ options change its settings.
    accelerator = Accelerator(
        project_dir=options.project_dir, global_batch_size=GLOBAL_BATCH, fsdp_plugin=FullyShardedDataParallelPlugin()
    )
    set_seed(0, device_specific=True)
    with accelerator.local_main_process_first():  # One download for each machine.
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(options.model)

    tokens = torch.tensor(tokenizer(options.text.read_text(encoding="utf-8-sig"), verbose=False)["input_ids"])
    if len(tokens) < 10 * options.context:
        parser.error(f"{options.text} has {len(tokens)} tokens. Use a text of at least {10 * options.context}.")
    passages = tokens.unfold(0, options.context, options.context)
    cut = len(passages) * 9 // 10
    train = DataLoader(TensorDataset(passages[:cut]), batch_size=2, shuffle=True)
    validation = DataLoader(TensorDataset(passages[cut:]), batch_size=2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    scheduler = get_linear_schedule_with_warmup(optimizer, num_warmup_steps=0, num_training_steps=options.updates)
    model, optimizer, scheduler, train, validation = accelerator.prepare(model, optimizer, scheduler, train, validation)
    run = accelerator.variables(loss=0.0, batches=0)  # Checkpoints hold these.

    if accelerator.resume():
        accelerator.print(f"resumed at update {accelerator.updates}")
    else:
        accelerator.print(f"before training: perplexity {perplexity(accelerator, model, validation):.1f}")
    model.train()
    for (batch,) in accelerator.steps(train, options.updates):
        with accelerator.accumulate(model):
            loss = model(batch, labels=batch, use_cache=False).loss
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        run.loss += loss.detach()
        run.batches += 1
        if accelerator.sync_gradients and accelerator.updates % 10 == 0:
            accelerator.print(f"update {accelerator.updates}: loss {run.loss / run.batches:.3f} on the main process")
            run.loss = 0.0
            run.batches = 0
        accelerator.checkpoint(every=50)
    accelerator.print(f"after training: perplexity {perplexity(accelerator, model, validation):.1f}")
    accelerator.checkpoint()

    folder = options.project_dir / "model"  # from_pretrained loads this.
    accelerator.save_model(model, folder)
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    accelerator.end_training()


if __name__ == "__main__":
    main()
