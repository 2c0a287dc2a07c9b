"""A small training run that tests stop, copy and resize."""

import hashlib

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from paceline import Accelerator, set_seed


class Points(Dataset):
    def __init__(self, length, jitter=0.1):
        generator = torch.Generator().manual_seed(1)
        self.x, self.y = torch.randn(length, 6, generator=generator), torch.randn(length, 1, generator=generator)
        self.jitter = jitter

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + self.jitter * torch.randn(6), self.y[index]


def network(noisy=True):
    middle = [nn.Dropout(0.2), nn.BatchNorm1d(40)] if noisy else []
    return nn.Sequential(nn.Linear(6, 40), nn.Tanh(), *middle, nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 1))


def digest(model):
    state = Accelerator().get_state_dict(model)
    return hashlib.sha256(
        b"".join(it.cpu().reshape(-1).view(torch.uint8).numpy().tobytes() for it in state.values())
    ).hexdigest()


def flat(model):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])


class Job:
    """Dropout, batch norm, augmentation, shuffling, clipping, a schedule, and an evaluation in each epoch."""

    def __init__(self, seed=0, length=30, workers=0, batch_size=3, model=network, **settings):
        self.accelerator = accelerator = Accelerator(**settings)
        set_seed(seed, device_specific=True)
        model = model()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, decay)
        train = DataLoader(Points(length), batch_size, shuffle=True, num_workers=workers)
        validation = DataLoader(Points(7), 2, shuffle=True)
        prepared = accelerator.prepare(model, optimizer, scheduler, train, validation)
        self.model, self.optimizer, self.scheduler, self.train, self.validation = prepared
        self.scores = []

    def step(self, x, y, weight=None):
        accelerator = self.accelerator
        with accelerator.accumulate(self.model):
            accelerator.backward((self.model(x) - y).square().mean(), weight=weight)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(self.model.parameters(), 0.5)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()

    def fit(self, epochs=2, pause=lambda: None):
        """`pause` is called wherever a script may save: at the start, after each batch, and after each epoch."""
        pause()
        for _ in self.accelerator.epochs(epochs):
            torch.rand(3)  # A resumed run comes through here a second time.
            for x, y in self.train:
                self.step(x, y)
                pause()
            self.evaluate()
            pause()
        self.accelerator.end_training()
        return digest(self.model), self.scores[-1:], self.accelerator.updates

    @torch.no_grad()
    def evaluate(self):
        self.model.eval()
        rows = [self.accelerator.gather_for_metrics(self.model(x)) for x, _ in self.validation]
        self.model.train()
        self.scores.append(torch.cat(rows).flatten().tolist())


def decay(step):
    return 1 / (1 + step / 5)
