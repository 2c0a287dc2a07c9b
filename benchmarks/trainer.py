"""How long a save stalls transformers' `Trainer`, with Paceline's additions and without them."""

import os
import tempfile
import threading
import time
from typing import Any

import torch
from harness import main, spread

import paceline.compat

SAVES = 4
ROUNDS = 3


def stalls(is_stock: bool) -> list[float]:
    """For each save of 1 GB: from the end of its step to the start of the next, and any wait in the steps after."""
    import transformers

    os.environ["PACELINE_STOCK_TRAINER"] = str(is_stock)
    found: list[float] = []

    class Clock(transformers.TrainerCallback):
        ended = 0.0

        def on_step_end(self, *_: Any, **__: Any) -> None:
            self.ended = time.perf_counter()

        def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            if state.global_step:
                found.append(time.perf_counter() - self.ended)
            for thread in threading.enumerate():  # As in a real job, saves lie further apart than a write takes.
                if thread.name.startswith("paceline-") and not thread.daemon:
                    thread.join()
            os.sync()

    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 10, "num_attention_heads": 12}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8192, **sizes))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(8192, (64, 4))]
    with tempfile.TemporaryDirectory() as folder:
        settings = {"max_steps": 2 * SAVES + 2, "save_steps": 2, "save_total_limit": 2, "disable_tqdm": True}
        arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=1, report_to=[], **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Clock()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [found[step] + found[step + 1] for step in range(1, 2 * SAVES, 2)]


def stall() -> None:
    paceline.compat.activate()
    import transformers

    transformers.logging.disable_progress_bar()
    rounds = [(stalls(is_stock=False), stalls(is_stock=True)) for _ in range(ROUNDS)]
    for title, saves in (("The first save", range(1)), ("Later saves", range(1, SAVES))):
        pairs = [(ours[save], stock[save]) for ours, stock in rounds for save in saves]
        times = [spread([1000 * pair[side] for pair in pairs]) for side in (0, 1)]
        share = spread([ours / stock for ours, stock in pairs])
        print(f"{title}: {share} of a stock Trainer's stall; {times[0]} ms against {times[1]}")


if __name__ == "__main__":
    main({"stall": stall})
