"""Each process's activation memory for one long sequence through a small Llama, split over 1, 2 and 4 processes."""

import os
import sys

import torch
from memory import peak_memory

from paceline import Accelerator, ParallelismConfig, PartialState, set_seed
from paceline.cli import jobs

TOKENS = 8192
SIZES = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4}


def measure() -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    accelerator = Accelerator(parallelism_config=ParallelismConfig(cp_size=PartialState().num_processes))
    set_seed(0)
    model = accelerator.prepare(LlamaForCausalLM(LlamaConfig(**SIZES, num_attention_heads=8, use_cache=False)))

    def step(length: int) -> float:
        tokens = torch.randint(SIZES["vocab_size"], (1, length))
        targets = torch.nn.functional.pad(tokens, (0, 1), value=-100)[:, 1:]
        with accelerator.maybe_context_parallel([tokens, targets], [1, 1]):
            loss = model(input_ids=tokens, labels=tokens, shift_labels=targets).loss
            count = (targets != -100).sum()
            accelerator.backward(loss, weight=count)
        return accelerator.reduce(loss.detach() * count).item() / (length - 1)

    step(64)  # The gradients, and what the first step imports, are no activations.
    model.zero_grad(set_to_none=False)
    with peak_memory() as peak:
        loss = step(TOKENS)
    norm = accelerator.clip_grad_norm_(model.parameters(), 1e9)
    largest = max(accelerator.gather_object([peak.megabytes]))
    accelerator.print(f"| {accelerator.num_processes} | {largest:.0f} | {loss:.6f} | {norm:.6f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure()
    else:
        print("| Processes | MB added by a step | Loss | Gradient norm |", flush=True)
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # glibc then gives freed tensors back to the system.
        for processes in (1, 2, 4):
            with jobs.launched(processes, [__file__, "--here"], ["--cpu"]) as job:
                if job.wait():
                    raise SystemExit(job.returncode)
