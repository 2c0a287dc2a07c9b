"""Running a loop with a save wherever it offers one, and resuming from each of those in a new accelerator."""

import itertools
import shutil
import warnings
from collections import deque
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

from paceline import Accelerator, PacelineWarning, set_seed


class Numbers(Dataset):
    """Each sample is its number and some noise, so that the order and the augmentation both show."""

    def __init__(self, first, count):
        self.first, self.count = first, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.first + index + torch.rand(()) / 2


class Script:
    """What a loop needs. `seen` has what each micro-batch was given, and a draw of its own."""

    def __init__(self, folder, saves=True, **settings):
        self.accelerator = Accelerator(cpu=True, project_dir=folder, **settings)
        set_seed(0, device_specific=True)
        model = torch.nn.Linear(1, 1)
        self.model, self.optimizer = self.accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
        self.folder, self.saves = Path(folder), saves
        self.seen, self.saved = [], []

    def numbers(self, first, batches, **options):
        """A prepared loader that gives each rank this many batches."""
        dataset = Numbers(first, batches * self.accelerator.num_processes)
        return self.accelerator.prepare(DataLoader(dataset, shuffle=True, **options))

    def train(self, *values):
        values = [float(value) for value in (*values, torch.rand(()))]
        with self.accelerator.accumulate(self.model):
            self.accelerator.backward(self.model(torch.tensor([sum(values) % 1])).square().sum())
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.seen.append(values)

    def save(self):
        if self.saves:
            folder = self.folder / f"at_{len(self.saved)}"
            self.accelerator.save_state(folder / "saved")
            self.saved.append((folder, len(self.seen)))

    def checkpoint(self):
        if self.saves and (path := self.accelerator.checkpoint()):
            self.accelerator.wait_for_checkpoint()
            folder = self.folder / "kept" / f"at_{len(self.saved)}"
            if self.accelerator.is_main_process:
                shutil.copytree(path, folder / "saved")
            self.saved.append((folder, len(self.seen)))

    def weights(self):
        return [parameter.item() for parameter in self.model.parameters()]


def forever(loader):
    while True:
        yield from loader


def ahead(batches, depth):
    waiting = deque()
    for batch in batches:
        waiting.append(batch)
        if len(waiting) > depth:
            yield waiting.popleft()
    yield from waiting


class Prefetcher:
    def __init__(self, loader):
        self.batches = iter(loader)
        self.waiting = next(self.batches, None)

    def next(self):
        batch, self.waiting = self.waiting, next(self.batches, None)
        return batch


def run(loop, folder, saves, **settings):
    """The script after its loop, and the warnings that it got."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        script = Script(folder, saves, **settings)
        loop(script.accelerator, script)
        script.accelerator.end_training()
    return script, [str(warning.message) for warning in caught if issubclass(warning.category, PacelineWarning)]


def faults(loop, folder, every=1, **settings):
    """How resumes differ from the uninterrupted run. Some are themselves saved, and resumed once more."""
    quiet, _ = run(loop, folder / "quiet", False, **settings)
    whole, found = run(loop, folder / "whole", True, **settings)
    assert whole.seen == quiet.seen, "saving changed the run"
    assert len(whole.saved) > 1
    for number, (place, done) in itertools.islice(enumerate(whole.saved), 0, None, every):
        saves_again = number % 4 == 1
        resumed, warned = run(loop, place, saves_again, **settings)
        found += [f"after {done}: {message}" for message in warned]
        if (resumed.seen, resumed.weights()) != (whole.seen[done:], whole.weights()):
            found.append(f"after {done}: {resumed.seen[:4]}..., of {len(resumed.seen)}, for {whole.seen[done:][:4]}")
        for later_place, more in resumed.saved[:5:2]:
            again, warned = run(loop, later_place, False, **settings)
            if warned or again.seen != whole.seen[done + more :]:
                found.append(f"after {done} and {more} more: {warned or again.seen[:4]}")
    return found
