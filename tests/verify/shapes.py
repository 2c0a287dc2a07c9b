"""Small training scripts for `paceline verify`. The first argument names the function to run, and the rest go to it."""

import gc
import itertools
import random
import sys
import time
import warnings
import weakref
from collections import OrderedDict

import torch
from torch.utils.data import DataLoader, Dataset

from paceline import Accelerator, FullyShardedDataParallelPlugin, set_seed

TOUCHED = []


def touch(*_):
    TOUCHED.append(1)
    raise ValueError("verify has run code of the script's")


class Watchful(type):
    __eq__ = __hash__ = touch


class Lazy(OrderedDict):
    values = items = keys = __iter__ = __len__ = __getitem__ = touch


class Proxy(metaclass=Watchful):
    __getattribute__ = state_dict = load_state_dict = touch
    __class__ = __dict__ = property(touch)


class Guarded(torch.Tensor):
    __torch_function__ = classmethod(touch)


class Counting(Dataset):
    """From its `start`-th read on, a sample depends on the number of reads."""

    def __init__(self, start, length=8):
        self.start = start
        self.length = length
        self.reads = 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads += 1
        return torch.full((3,), float(index + (self.reads >= self.start)))


class Run:
    def __init__(self, samples=8, data=None, prepares_loader=True, seed=0, **options):
        self.accelerator = Accelerator(project_dir="run", cpu=True, **options)
        if seed is not None:
            set_seed(seed)
        model = torch.nn.Linear(3, 1)
        self.loader = DataLoader(torch.randn(samples, 3) if data is None else data, 2, shuffle=data is None)
        self.model, self.optimizer = self.accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))
        if prepares_loader:
            self.loader = self.accelerator.prepare(self.loader)
        self.accelerator.resume()

    def step(self, batch, scale=1):
        with self.accelerator.accumulate(self.model):
            loss = self.model(batch).square().mean() * scale
            self.accelerator.backward(loss)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss.item()

    def fit(self, epochs=2, scale=lambda: 1, wrap=iter):
        for _ in self.accelerator.epochs(epochs):
            for batch in wrap(self.loader):
                self.step(batch, scale())
                self.accelerator.checkpoint(every=100)


def plain(samples, epochs):
    Run(int(samples)).fit(int(epochs))


def sound():
    run = Run(12, gradient_accumulation_steps=2)
    accelerator = run.accelerator
    kept = accelerator.variables(losses=[])
    for _ in accelerator.epochs(3):
        kept.losses = []
        for batch in run.loader:
            kept.losses.append(run.step(batch))
            accelerator.log({"loss": kept.losses[-1], "clock": time.time()})
            accelerator.checkpoint(every=100)
        accelerator.log({"mean": sum(kept.losses) / len(kept.losses)})


def sharded():
    plugin = FullyShardedDataParallelPlugin()
    Run(fsdp_plugin=plugin, global_batch_size=4, reproducible=True).fit()


def zipped():
    run = Run()
    accelerator = run.accelerator
    other, validation = accelerator.prepare(*(DataLoader(torch.randn(6, 3), 2, shuffle=True) for _ in range(2)))

    def validate():
        accelerator.log({"validation": sum(run.model(batch).sum().item() for batch in validation)})

    validate()
    for epoch in accelerator.epochs(3):
        accelerator.log({"epoch": epoch})
        for first, second in zip(run.loader, other, strict=False):
            loss = run.step(first + second)
            accelerator.checkpoint(every=100)
            accelerator.log({"loss": loss}, step=accelerator.updates)
        validate()


def epoch_mean(use, saves):
    run = Run()
    accelerator = run.accelerator
    for _ in accelerator.epochs(3):
        losses = []
        for batch in run.loader:
            losses.append(run.step(batch))
            if saves == "each batch":
                accelerator.checkpoint(every=100)
            elif saves == "seldom" and accelerator.updates % 5 == 0:
                accelerator.save_state("saved")
        mean = sum(losses) / len(losses)
        if use == "logged":
            accelerator.log({"mean": mean})
        if saves == "each epoch":
            accelerator.save_state("saved")


def epoch_saves(in_loop):
    run = Run()
    accelerator = run.accelerator
    for _ in accelerator.epochs(1000):
        losses = [run.step(batch) for batch in run.loader] if in_loop == "none" else with_rare_save(run)
        accelerator.log({"mean": sum(losses) / len(losses)})
        accelerator.save_state("saved")


def with_rare_save(run):
    losses = []
    for batch in run.loader:
        losses.append(run.step(batch))
        if run.accelerator.updates % 501 == 0:
            run.accelerator.save_state("saved")
    return losses


def saves_before_decay():
    run = Run()
    for _ in run.accelerator.epochs(3):
        for batch in run.loader:
            run.step(batch)
        run.accelerator.save_state("saved")
        run.optimizer.param_groups[0]["lr"] /= 2


def window_sum():
    run = Run(gradient_accumulation_steps=2)
    total = 0
    for _ in run.accelerator.epochs(2):
        for batch in run.loader:
            total += run.step(batch)
            if run.accelerator.sync_gradients:
                run.accelerator.log({"total": total})
                total = 0
            run.accelerator.save_state("saved")


def one_more_at_end():
    run = Run()
    while True:
        for batch in run.loader:
            run.step(batch)
            run.accelerator.checkpoint(every=100)
            if run.accelerator.updates >= 7:
                return


def own_epochs():
    warnings.simplefilter("ignore")
    run = Run()
    for _epoch in range(1000):
        for batch in run.loader:
            run.step(batch)
            run.accelerator.checkpoint(every=100)


def cycle(saves):
    run = Run()
    for batch in itertools.cycle(run.loader):
        run.step(batch)
        if saves == "saves":
            run.accelerator.checkpoint(every=100)


def ahead(loader):
    batches = iter(loader)
    held = next(batches, None)
    while held is not None:
        following = next(batches, None)
        yield held
        held = following


def read_ahead():
    Run().fit(wrap=ahead)


def drained():
    """The weights do not show the fault, and it is only in a batch that is trained on after its pass has run out."""
    Run(data=Counting(start=19, length=10)).fit(scale=lambda: 0, wrap=pairs)


def pairs(loader):
    batches = iter(loader)
    while pair := list(itertools.islice(batches, 2)):
        yield torch.cat(pair)


def inference(start):
    accelerator = Accelerator(project_dir="run", cpu=True)
    set_seed(0)
    loader = accelerator.prepare(DataLoader(Counting(int(start)), 1))
    accelerator.resume()
    for batch in loader:
        accelerator.log({"sum": batch.sum()})
        accelerator.checkpoint(every=100)


def rank_fails():
    run = Run()
    is_resumed = run.accelerator.updates > 0
    run.fit(scale=lambda: {}["scale"] if is_resumed and run.accelerator.process_index else 1)


def final_save():
    run = Run()
    for _ in run.accelerator.epochs(2):
        for batch in run.loader:
            run.step(batch)
            run.accelerator.checkpoint(every=100)
        outcome = "trained"
    run.accelerator.save_state("run/final")
    print(outcome)


def own_generator():
    noise = random.Random(0)
    Run().fit(scale=noise.random)


def own_counter(use):
    run = Run()
    seen = 0
    for _ in run.accelerator.epochs(2):
        for batch in run.loader:
            seen += 1
            if use == "draw" and seen % 3 == 0:
                torch.rand(1)
            run.step(batch, 1 / seen if use == "scale" else 1)
            run.accelerator.checkpoint(every=100)


def own_turns():
    run = Run(16)
    other = run.accelerator.prepare(DataLoader(torch.randn(16, 3), 2))
    iterators = [iter(run.loader), iter(other)]
    turn = 0
    while run.accelerator.updates < 12:
        run.step(next(iterators[turn % 2]))
        turn += 1
        run.accelerator.checkpoint(every=100)


def unprepared_loader():
    Run(prepares_loader=False).fit()


def only_torch_is_seeded(draws="nothing"):
    random.seed()
    torch.manual_seed(0)
    run = Run(seed=None)
    if draws == "in each step":
        run.model.register_forward_hook(lambda *_: random.random() and None)
    run.fit()


def unseeded():
    Run(seed=None).fit()


def drawing_hook():
    run = Run()
    run.accelerator.register_save_state_pre_hook(lambda *_: torch.rand(1))
    run.fit()


def watched_globals():
    globals().update(LAZY=Lazy(), PROXY=Proxy(), INSIDE={"a": [Lazy(), Proxy()]}, NUMBERS=iter(range(3)))
    globals().update(GUARDED=torch.zeros(1).as_subclass(Guarded))
    gc.disable()
    run = Run()
    for _ in run.accelerator.epochs(1):
        for batch in run.loader:
            held = Counting(0)
            reference = weakref.ref(held)
            run.step(batch)
            del held
            assert reference() is None, "verify keeps a variable alive"
            run.accelerator.checkpoint(every=100)
    assert not TOUCHED and list(globals()["NUMBERS"]) == [0, 1, 2]


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
