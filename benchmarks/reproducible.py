"""The step time of the demo's model with `reproducible=True`, beside the default mode's, on 2 processes."""

import statistics
import time
from collections.abc import Callable

import torch
from torch.utils.data import DataLoader

from paceline import Accelerator, PartialState, set_seed
from paceline.cli import jobs
from paceline.examples.train_language_model import LanguageModel, Passages

ROUNDS = 15
UPDATES = 10


def trainer(**settings: object) -> Callable[[], float]:
    accelerator = Accelerator(**settings)
    set_seed(0)
    model = LanguageModel()
    loader = DataLoader(Passages(torch.randint(256, (10**5,)), 48 * UPDATES, jitter=True), 8, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)

    def seconds_for_each_update() -> float:
        torch.use_deterministic_algorithms(accelerator.reproducible)
        accelerator.wait_for_everyone()
        start = time.perf_counter()
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).mean())
                accelerator.clip_grad_norm_(model.parameters(), 1.0) if accelerator.sync_gradients else None
                optimizer.step()
                optimizer.zero_grad()
        return (time.perf_counter() - start) / UPDATES

    return seconds_for_each_update


def compare() -> None:
    modes = [trainer(gradient_accumulation_steps=3), trainer(global_batch_size=48, reproducible=True)]
    rounds = [[mode() for mode in modes] for _ in range(ROUNDS + 1)][1:]
    default, exact = (statistics.median(times) * 1000 for times in zip(*rounds, strict=True))
    ratios = [second / first for first, second in rounds]
    PartialState().print(
        f"An update takes {default:.1f} ms by default and {exact:.1f} ms with reproducible=True: "
        f"{statistics.median(ratios):.3f}x ({min(ratios):.3f} to {max(ratios):.3f})"
    )


if __name__ == "__main__":
    if PartialState().use_distributed:
        compare()
    else:
        with jobs.launched(2, [__file__], [] if torch.cuda.device_count() > 1 else ["--cpu"]) as job:
            raise SystemExit(job.wait())
