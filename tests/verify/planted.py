"""A training script for `paceline verify`, with the fault that its first argument names."""

import sys

import numpy as np
import torch
from loops import Points, network
from torch.utils.data import DataLoader

from paceline import Accelerator, set_seed


class Private(Points):
    generator = np.random.default_rng()

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + self.generator.random(), y


class Trainer:
    def __init__(self, average):
        self.average = average


def main(fault, folder):
    exact = {} if fault == "default mode" else {"global_batch_size": 8, "reproducible": True}
    accelerator = Accelerator(project_dir=folder, **exact)
    set_seed(0)
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    loader = DataLoader((Private if fault == "generator" else Points)(30), 2, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if fault != "scheduler":
        scheduler = accelerator.prepare(scheduler)
    trainer = Trainer(torch.optim.swa_utils.AveragedModel(accelerator.unwrap_model(model)))
    if fault != "average":
        accelerator.register_for_checkpointing(trainer.average)
    if fault != "resume":
        accelerator.resume()
    for _ in range(2) if fault == "range" else accelerator.epochs(1000):
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward((model(x) - y).square().mean())
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                scheduler.step()
                trainer.average.update_parameters(accelerator.unwrap_model(model))
            accelerator.checkpoint(every=500)
        accelerator.save_model(model, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
