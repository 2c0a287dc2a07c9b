"""The job that `chaos.py` kills: the demo's model, with a logging `gather`, loader workers and background saves.

    chaos_job.py FOLDER LIBRARY

Each rank writes a line to FOLDER/events at its start, after each optimizer step and after each finished update. The job
ends at the update that FOLDER/end names. LIBRARY is `paceline`, or `accelerate` for the same loop with its own saves.
"""

import hashlib
import os
import shutil
import sys
import time
from pathlib import Path

EVERY = 10


def note(folder: Path, event: str, value: object = "-") -> None:
    line = f"{time.time():.4f} {os.getpid()} {os.environ.get('RANK', 0)} {event} {value}"
    with (folder / "events").open("a") as events:
        events.write(f"{line:<63}\n")  # No line then crosses a page, where a reader or a kill could find half of it.


def is_last(folder: Path, update: int) -> bool:
    end = folder / "end"
    return end.exists() and update >= int(end.read_text())


def build():
    import torch
    from torch.utils.data import DataLoader

    from paceline.examples.train_language_model import PASSAGES, LanguageModel, Passages

    torch.manual_seed(0)
    text = torch.randint(0, 128, (100_000,), dtype=torch.uint8)
    loader = DataLoader(Passages(text, PASSAGES, jitter=True), batch_size=4, shuffle=True, num_workers=1)
    model = LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999), loader


def train_step(accelerator, model, optimizer, scheduler, batch):
    with accelerator.accumulate(model):
        loss = model(batch).mean()
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return loss.detach()


def note_digest(folder: Path, model) -> None:
    weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
    note(folder, "digest", hashlib.sha256(weights).hexdigest()[:16])


def with_paceline(folder: Path) -> None:
    from paceline import Accelerator

    project = os.environ.get("CHAOS_PROJECT", folder / "run")
    accelerator = Accelerator(cpu=True, project_dir=project, global_batch_size=48, reproducible=True)
    model, optimizer, scheduler, loader = accelerator.prepare(*build())
    accelerator.resume()
    note(folder, "resumed", accelerator.updates)
    for batch in accelerator.steps(loader, 10**9):
        loss = train_step(accelerator, model, optimizer, scheduler, batch)
        if accelerator.sync_gradients:
            note(folder, "stepped", accelerator.updates)
            accelerator.log({"loss": accelerator.gather(loss).mean().item()})
            note(folder, "finished", accelerator.updates)
        accelerator.checkpoint(every=EVERY, on_failure=True)
        if accelerator.sync_gradients and is_last(folder, accelerator.updates):
            break
    accelerator.end_training()
    note_digest(folder, model)


def with_accelerate(folder: Path) -> None:
    """As its examples resume, and with a rename, without which a kill during a save would end the comparison."""
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=12 // int(os.environ["WORLD_SIZE"]))
    model, optimizer, scheduler, loader = accelerator.prepare(*build())
    saved = sorted(int(path.name) for path in folder.glob("[0-9]*"))
    update = saved[-1] if saved else 0
    if saved:
        accelerator.load_state(folder / str(update))
    note(folder, "resumed", update)
    updates_in_epoch = len(loader) // accelerator.gradient_accumulation_steps
    while not is_last(folder, update):
        epoch, done = divmod(update, updates_in_epoch)
        loader.set_epoch(epoch)
        for batch in accelerator.skip_first_batches(loader, done * accelerator.gradient_accumulation_steps):
            loss = train_step(accelerator, model, optimizer, scheduler, batch)
            if not accelerator.sync_gradients:
                continue
            update += 1
            note(folder, "stepped", update)
            accelerator.log({"loss": accelerator.gather(loss).mean().item()})
            note(folder, "finished", update)
            if update % EVERY == 0:
                accelerator.save_state(folder / "draft")
                accelerator.wait_for_everyone()
                if accelerator.is_main_process:
                    shutil.move(folder / "draft", folder / str(update))
            if is_last(folder, update):
                break
    note_digest(folder, model)


if __name__ == "__main__":
    {"paceline": with_paceline, "accelerate": with_accelerate}[sys.argv[2]](Path(sys.argv[1]))
