"""A launched job in which each attempt meets the next of a list of faults. As a script, it is that job."""

import functools
import json
import os
import signal
import sys
import time
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import launches
import loops
import torch
from torch.utils.data import DataLoader, IterableDataset

from paceline import Accelerator, PacelineWarning, ParallelismConfig, set_seed
from paceline.storage import catalog

UPDATES = 26
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


class Fault(NamedTuple):
    update: int
    """The one in whose body it comes."""
    rank: int
    place: str
    """`loader`, `backward`, `gather` (after the step), `evaluation` or `after` (after `checkpoint()`), or `end`."""
    how: str = "kill"


def run(folder, size, faults=(), flags=(), env=None, **settings):
    """Returns the launch, with the updates at which its attempts `resumed`, and each rank's `results`."""
    folder.mkdir(exist_ok=True)
    arguments = __file__, folder, json.dumps({"faults": faults, **settings})
    options = f"--num_processes={size}", f"--max_restarts={len(faults)}", *flags
    done = launches.run("launch", *options, *arguments, env=env, forking=True)
    assert done.returncode == 0, done.stderr
    done.resumed = [int(line.split()[1]) for line in done.stdout.splitlines() if line.startswith("resumed")]
    done.results = [json.loads((folder / f"result-{rank}").read_text()) for rank in range(size)]
    return done


def strike(how):
    if how == "raise":
        raise KeyError("planted")
    if how == "exit":
        os._exit(3)
    os.kill(os.getpid(), {"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[how])


class Numbered(loops.Points):
    def __getitem__(self, index):
        return (*super().__getitem__(index), index)


class Stream(IterableDataset):
    def __init__(self, part=slice(None)):
        self.part = part

    def __iter__(self):
        points = Numbered(120)
        return (points[index] for index in range(120)[self.part])


class Average:
    def __init__(self, model):
        self.model = model
        self.values = [parameter.detach().clone() for parameter in model.parameters()]

    def update(self):
        for value, parameter in zip(self.values, self.model.parameters(), strict=True):
            value.lerp_(parameter.detach(), 0.1)

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


def build(settings):
    accelerator = Accelerator(
        project_dir=settings.project,
        log_with="jsonl" if settings.logs else None,
        global_batch_size=12 if settings.reproducible else None,
        reproducible=settings.reproducible,
        parallelism_config=ParallelismConfig(*settings.layout) if settings.layout else None,
    )
    set_seed(0)
    model = loops.network(noisy=settings.noisy)
    if settings.large:  # So that some tensors are only referred to.
        from paceline.checkpoint.failure import keeper

        keeper.SMALL_STATE_BYTES = 0
        keeper._SMALL_TENSOR_BYTES = 256
    if settings.layout:
        model._no_split_modules = ("Linear",)
    model = accelerator.prepare(model)
    if settings.optimizer == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, loops.decay)
    if settings.data == "own":
        part = slice(accelerator.process_index, None, accelerator.num_processes)
        loader = accelerator.prepare_data_loader(DataLoader(Stream(part), 2), presharded=True)
    elif settings.data == "stream":
        loader = DataLoader(Stream(), 2, num_workers=settings.workers)
    else:
        loader = DataLoader(Numbered(120), 2, shuffle=True, num_workers=settings.workers)
    return accelerator, model, *accelerator.prepare(optimizer, scheduler, loader)


def train(folder, settings):
    accelerator, *prepared = build(settings)
    try:
        fit(folder, settings, accelerator, *prepared)
    except Exception:
        if settings.catches:  # As under Hydra, with a clean-up of the script's own.
            accelerator.end_training()
            sys.exit(1)
        raise


def fit(folder, settings, accelerator, model, optimizer, scheduler, loader):
    fault = Fault(*settings.faults[ATTEMPT]) if len(settings.faults) > ATTEMPT else None

    def meet(place, update):
        if fault and (fault.update, fault.place) == (update, place):
            if place == "after" and update % settings.every:
                accelerator.wait_for_everyone()  # So each has come to checkpoint().
            if fault.rank in (accelerator.process_index, -1):
                strike(fault.how)
            if settings.sleeps:
                time.sleep(600)

    average = Average(model)
    accelerator.register_for_checkpointing(*[] if settings.layout else [average])
    state = accelerator.variables(total=0.0, seen=[], own=0.0)
    accelerator.init_trackers("run")
    accelerator.resume()
    accelerator.print("resumed", accelerator.updates)
    for x, y, indices in accelerator.steps(loader, UPDATES):
        update = accelerator.updates + 1
        with accelerator.accumulate(model):
            loss = (model(x) - y).square().mean()
            meet("backward", update)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            meet("gather", update)
        state.seen += sorted(accelerator.gather(indices).tolist())
        if accelerator.sync_gradients:
            mean = accelerator.gather(loss.detach()).mean().item()
            state.total += mean
            state.own += loss.item() if settings.own_variable else 0
            state.own += settings.main_variable and accelerator.is_main_process and update > 8
            accelerator.log({"loss": mean})
            scheduler.step()
            average.update()
        accelerator.checkpoint(every=settings.every, on_failure=settings.on_failure)
        if settings.evaluates and accelerator.sync_gradients and update % 5 == 0:
            meet("evaluation", update)
            state.total += accelerator.gather(torch.ones(1)).sum().item()
            scheduler.step()
            accelerator.checkpoint(metric=abs(update - 10), keep_best=1)
        if accelerator.sync_gradients:
            meet("after", update)
            if fault and (fault.update, fault.place, fault.rank) == (update + 1, "loader", accelerator.process_index):
                accelerator._loop.observer.before_batch = functools.partial(lambda how, _: strike(how), fault.how)
    best = accelerator.best_checkpoint
    meet("end", UPDATES)
    accelerator.end_training()
    result = {"digest": loops.digest(model), "total": state.total, "seen": state.seen, "own": state.own}
    result["average"] = None if settings.layout else [value.tolist() for value in average.values]
    result["best"] = best and catalog.info(best)["updates"]
    (folder / f"result-{accelerator.process_index}").write_text(json.dumps(result))


def main():
    folder = Path(sys.argv[1])
    settings = {"project": str(folder), "reproducible": True, "every": 8, "on_failure": True, "noisy": True}
    settings |= dict.fromkeys(("layout", "logs", "large", "optimizer", "data", "sleeps", "own_variable", "catches"))
    settings |= {"workers": 0, "main_variable": False, "evaluates": False} | json.loads(sys.argv[2])
    warnings.simplefilter("always", PacelineWarning)
    train(folder, SimpleNamespace(**settings))


if __name__ == "__main__":
    main()
