"""A training step, the demo's whole run and the command's start, beside plain torch, Accelerate and Fabric."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import accelerate
import torch
from harness import compare, main
from lightning_fabric import Fabric
from torch.utils.data import DataLoader, TensorDataset

import paceline
from paceline.examples.train_language_model import PASSAGES, LanguageModel, Passages

LIBRARIES = ("Paceline", "torch", "Accelerate", "Fabric")


class Loop:
    """What a training loop calls, in each library's way."""

    def __init__(
        self, library: str, model: Any, optimizer: Any, loader: Any = None, device: str = "cpu", **settings: Any
    ) -> None:
        self.accumulate: Any = contextlib.nullcontext
        self.backward: Any = torch.Tensor.backward
        if library == "Fabric":
            fabric = Fabric(accelerator=device, devices=1)
            (model, optimizer), self.backward = fabric.setup(model, optimizer), fabric.backward
            loader = loader and fabric.setup_dataloaders(loader)
        elif library != "torch":
            package = paceline if library == "Paceline" else accelerate
            self.accelerator = accelerator = package.Accelerator(cpu=device == "cpu", **settings)
            model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
            self.accumulate, self.backward = accelerator.accumulate, accelerator.backward
        self.model, self.optimizer, self.loader = model, optimizer, loader


def steps(device: str = "cpu", rounds: int = 300) -> None:
    def trainer(library: str) -> Callable[[], None]:
        network = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)).to(device)
        loop = Loop(library, network, torch.optim.SGD(network.parameters(), 0.01), device=device)
        batch = torch.randn(32, 64, device=device)

        def train() -> None:
            for _ in range(50):
                with loop.accumulate(loop.model):
                    loop.backward(loop.model(batch).square().mean())
                    loop.optimizer.step()
                    loop.optimizer.zero_grad()

        return train

    compare(f"50 steps of a 64-64-1 MLP inside `accumulate`, {device}", {it: trainer(it) for it in LIBRARIES}, rounds)


def recorded_steps(rounds: int = 300) -> None:
    """Every step also calls `checkpoint()`, which keeps the run's history and never comes to save."""

    def trainer(library: str, folder: str, has_loader: bool) -> Callable[[], None]:
        network = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
        loader = DataLoader(TensorDataset(torch.randn(50 * 32, 64)), 32) if has_loader else None
        loop = Loop(library, network, torch.optim.SGD(network.parameters(), 0.01), loader, project_dir=folder)
        batches = loop.loader or [[torch.randn(32, 64)]] * 50

        def train() -> None:
            for (batch,) in batches:
                with loop.accumulate(loop.model):
                    loop.backward(loop.model(batch).square().mean())
                    loop.optimizer.step()
                    loop.optimizer.zero_grad()
                if library == "Paceline":
                    loop.accelerator.checkpoint(every=10**9)

        return train

    for has_loader in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            title = f"The same with `checkpoint()` and its history{', and a loader' if has_loader else ''}"
            compare(title, {it: trainer(it, folder, has_loader) for it in ("Paceline", "torch")}, rounds)


def demo() -> None:
    """Each library saves every 15 updates in its own way. Paceline has `reproducible=True` on, as the demo has."""
    text = torch.randint(256, (10**5,), dtype=torch.uint8)

    def train(library: str, folder: str) -> Iterator[None]:
        network = LanguageModel()
        loader = DataLoader(Passages(text, PASSAGES, jitter=True), 8, shuffle=True, num_workers=1)
        exact = {"global_batch_size": 48, "reproducible": True, "project_dir": folder}
        settings = exact if library == "Paceline" else {"gradient_accumulation_steps": 6}
        torch.use_deterministic_algorithms(False)
        loop = Loop(library, network, torch.optim.AdamW(network.parameters(), 5e-3), loader, **settings)
        by_hand = library in ("torch", "Fabric")
        for epoch in range(2):
            for number, batch in enumerate(loop.loader, 1):
                with loop.accumulate(loop.model):
                    loss = loop.model(batch).mean()
                    loop.backward(loss / 6 if by_hand else loss)
                    if number % 6 == 0:
                        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
                        loop.optimizer.step()
                        loop.optimizer.zero_grad()
                if library == "Paceline":
                    loop.accelerator.checkpoint(every=15)
                elif number % 90 == 0 and by_hand:
                    torch.save([network.state_dict(), loop.optimizer.state_dict()], f"{folder}/state.pt")
                elif number % 90 == 0:
                    loop.accelerator.save_state(folder)
                # A background save must not run on into another library's turn.
                if number % 2 == 0 and (epoch * len(loader) + number) % 90 >= 18:
                    yield
                    torch.use_deterministic_algorithms(library == "Paceline")
        if not by_hand:
            loop.accelerator.end_training()

    def run(library: str) -> Iterator[None]:
        with tempfile.TemporaryDirectory() as folder:
            yield from train(library, folder)

    compare("The demo's whole training, one process", {it: partial(run, it) for it in LIBRARIES}, 5)


def start() -> None:
    def show_help(name: str) -> None:
        subprocess.run([Path(sys.executable).with_name(name.lower()), "--help"], check=True, capture_output=True)

    compare("`--help`", {it: partial(show_help, it) for it in ("Paceline", "Accelerate")})


if __name__ == "__main__":
    main({"step": steps, "history": recorded_steps, "demo": demo, "help": start})
