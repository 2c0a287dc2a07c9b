"""A small language model with tied, frozen and sometimes unused weights, and its training in any layout."""

import contextlib

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from paceline import Accelerator, FullyShardedDataParallelPlugin, ParallelismConfig, set_seed


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.up, self.down, self.drop = (
            nn.LayerNorm(7),
            nn.Linear(7, 12),
            nn.Linear(12, 7),
            nn.Dropout(dropout),
        )

    def forward(self, hidden):
        return hidden + self.drop(self.down(self.up(self.norm(hidden)).tanh()))


class Model(nn.Module):
    _no_split_modules = ("Block", "Embedding", "NotInThisModel")
    tp_plan = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}  # noqa: RUF012

    def __init__(self, dropout=0.0):
        super().__init__()
        self.tokens, self.head = nn.Embedding(11, 7), nn.Linear(7, 11)
        self.blocks = nn.ModuleList([Block(dropout), Block(dropout)])
        self.head.weight = self.tokens.weight
        self.blocks[0].norm.requires_grad_(False)
        self.unused, self.gain = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(1))
        self.register_buffer("shift", torch.rand(7))

    def forward(self, tokens, labels):
        hidden = self.tokens(tokens) + self.shift
        for block in self.blocks:
            hidden = block(hidden)
        return nn.functional.cross_entropy((self.head(hidden) * self.gain).flatten(0, 1), labels.flatten())


def data(length, masked):
    generator = torch.Generator().manual_seed(3)
    tokens, labels = torch.randint(11, (2, length, 5), generator=generator)
    if masked:
        labels[torch.rand(length, 5, generator=generator) < 0.4] = -100
        labels[2:4] = -100  # The mean of this micro-batch is NaN.
    return TensorDataset(tokens, labels)


def settings(layout):
    """`layout` is (replicated, sharded, tensor-parallel), or a plugin's arguments."""
    if isinstance(layout, dict):
        return {"fsdp_plugin": FullyShardedDataParallelPlugin(**layout)}
    return {"parallelism_config": ParallelismConfig(*layout)} if layout else {}


def weights(accelerator, model):
    return accelerator.broadcast_object_list([accelerator.get_state_dict(model)])[0]


class Training:
    """Updates of 12 samples. Without a layout it is plain PyTorch."""

    def __init__(self, layout=None, seed=0, length=36, noisy=False, weighted=False, clip="norm", kind=None, **options):
        self.accelerator = accelerator = None if layout is None else Accelerator(**settings(layout), **options)
        set_seed(seed, device_specific=bool(accelerator))
        self.model, self.weighted, self.clip = Model(0.2 * noisy), weighted, clip
        self.listed = list(self.model.parameters())
        self.optimizer = (kind or torch.optim.SGD)(
            self.listed, 0.05, weight_decay=0.1, **({} if kind else {"momentum": 0.5})
        )
        self.loader = DataLoader(data(length, weighted), 2 if accelerator else 12, shuffle=noisy)
        self.norms = []
        if accelerator:
            self.model, self.optimizer, self.loader = accelerator.prepare(self.model, self.optimizer, self.loader)
            if not accelerator.global_batch_size:
                accelerator.gradient_accumulation_steps = 12 // self.loader.total_batch_size

    def fit(self, epochs=1, pause=lambda: None):
        accelerator = self.accelerator
        tools = accelerator or torch.nn.utils
        for _ in accelerator.epochs(epochs) if accelerator else range(epochs):
            for tokens, labels in self.loader:
                with accelerator.accumulate(self.model) if accelerator else contextlib.nullcontext():
                    loss, count = self.model(tokens, labels), (labels >= 0).sum() if self.weighted else None
                    accelerator.backward(loss, weight=count) if accelerator else loss.backward()
                    if self.clip == "value":
                        tools.clip_grad_value_(self.model.parameters(), 0.05)
                    elif not accelerator or accelerator.sync_gradients:
                        order = float("inf") if self.clip == "largest" else 2
                        self.norms.append(tools.clip_grad_norm_(self.listed, 0.3, order).item())
                    self.optimizer.step()
                    self.optimizer.zero_grad()
                pause()
        return weights(accelerator, self.model) if accelerator else self.model.state_dict()
