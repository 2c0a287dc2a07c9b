"""The runs whose results a release has recorded under stored/. They use the public API alone.

`python tests/released.py tests/stored/VERSION` records them, once, with that release installed. Stored pickles name the
classes of this module and of `zoo`, so those keep their names.
"""

import argparse
import dataclasses
import enum
import hashlib
import importlib
import inspect
import json
import os
import pickle
import sys
import tempfile
import warnings
from pathlib import Path

import ranks
import torch
import zoo
from loops import Points, network
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import paceline
from paceline import Accelerator, DataLoaderConfiguration, set_seed

HERE = Path("/proc/self/cwd")
"""The current folder, also in a pickle that holds absolute paths."""

# Runs


class Rows(Dataset):
    def __init__(self, length=22):
        self.x, self.y = torch.rand(2, length, 6, generator=torch.Generator().manual_seed(1))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + torch.rand(6) / 8, self.y[index, :1]


class Streamed(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


class Elementwise(nn.Module):
    """With batches of two, no sum here has an order, so every processor gives the same bits."""

    def __init__(self):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.rand(6)), nn.Parameter(torch.rand(6))

    def forward(self, x):
        return (x * self.gain + self.shift) * (torch.rand(x.shape) > 0.25)


def settings_of(mode):
    """Plugins read the environment, so they are made in the rank."""
    return {
        "plain": {},
        "accumulated": {"gradient_accumulation_steps": 2},
        "weighted": {"gradient_accumulation_steps": 3},
        "fp16": {"mixed_precision": "fp16", "gradient_accumulation_steps": 2},
        "bf16": {"mixed_precision": "bf16"},
        "global batch": {"global_batch_size": 8},
        "reproducible": {"global_batch_size": 8, "reproducible": True},
        "stream": {},
        "reproducible stream": {"global_batch_size": 8, "reproducible": True},
        "workers": {},
        "seedable": {"dataloader_config": DataLoaderConfiguration(use_seedable_sampler=True)},
        "dispatched": {"dataloader_config": DataLoaderConfiguration(dispatch_batches=True)},
        "fsdp": {"fsdp_plugin": paceline.FullyShardedDataParallelPlugin(), "gradient_accumulation_steps": 2},
        "hybrid": {"parallelism_config": paceline.ParallelismConfig(2, 2)},
        "tensor parallel": {"parallelism_config": paceline.ParallelismConfig(1, 2, 2)},
    }[mode]


MODES = [
    *[(mode, size) for mode in ("plain", "weighted", "fp16", "global batch", "reproducible") for size in (1, 3)],
    *[(mode, 3) for mode in ("accumulated", "bf16", "stream", "reproducible stream", "seedable", "dispatched", "fsdp")],
    ("workers", 2),
    ("hybrid", 4),
    ("tensor parallel", 4),
]


class Training:
    """With `portable`, arithmetic that no processor changes. Otherwise Adam, dropout, batch norm and a clipped norm."""

    def __init__(self, mode, portable=True, kind=Accelerator, **settings):
        self.accelerator = accelerator = kind(**settings_of(mode), **settings)
        self.mode, self.portable = mode, portable
        set_seed(0, device_specific=True)
        if portable:
            model, data = Elementwise(), Rows()
            optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
        else:
            model, data = network(), Points(24)
            model.tp_plan = {"4": "colwise", "6": "rowwise"}
            optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        if "stream" in mode:
            loader = DataLoader(Streamed(data), 2)
        else:
            loader = DataLoader(data, 2, shuffle=True, num_workers=2 * (mode == "workers"))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 6, 0.5)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "tp_size is 2, but no layer")
            self.model, self.optimizer, self.scheduler, self.loader = accelerator.prepare(
                model, optimizer, scheduler, loader
            )

    def step(self, x, y, model=None):
        accelerator, model = self.accelerator, model or self.model
        with accelerator.accumulate(model), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "A weighted batch is filled up")
            error = model(x) - y
            accelerator.backward((error * error).mean(), weight=int(x[0, 0] > 0.5) + 1 if self.weighs else None)
            if self.portable:
                accelerator.clip_grad_value_(model.parameters(), 0.125)
            elif accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()

    @property
    def weighs(self):
        return self.mode == "weighted"

    def begin(self, steps):
        """Returns the iterator, which keeps the pass going."""
        batches = iter(self.loader)
        for _ in range(steps):
            self.step(*next(batches))
        return batches

    def finish(self):
        """Two passes. Returns the digest of the weights, and the count of updates."""
        for _ in range(2):
            for batch in self.loader:
                self.step(*batch)
        state = self.accelerator.broadcast_object_list([self.accelerator.get_state_dict(self.model)])[0]
        return [digest(state.values()), self.accelerator.updates]


def digest(tensors):
    values = b"".join(tensor.detach().reshape(-1).view(torch.uint8).numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(values).hexdigest()[:16]


def trained(mode):
    return {"portable": Training(mode).finish(), "usual": Training(mode, portable=False).finish()}


def kernels():
    """Plain PyTorch on the usual run's kernels. Where this differs, so may that run."""
    results = []
    for dtype in (None, torch.bfloat16, torch.float16):
        torch.manual_seed(0)
        model = network()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        for x, y in DataLoader(Points(24), 2):
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                output = model(x)
            (output.float() - y).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        results += model.parameters()
    return digest(results)


# Pickles. Each has a function that makes the object, and one that goes on with a copy of it.


def in_mid_epoch(mode, steps=3, **settings):
    def make():
        training = Training(mode, **settings)
        batches = training.begin(steps)
        return pickle.dumps(training), batches

    return make


def go_on(training):
    return training.finish()


def with_trackers():
    training = Training("fp16", project_dir=HERE / "run", log_with="jsonl")
    training.accelerator.init_trackers("project")
    batches = training.begin(3)
    training.accelerator.log({"loss": 1.0}, 1)
    return pickle.dumps(training), batches


def go_on_logging(training):
    result = training.finish()
    training.accelerator.log({"loss": 0.5}, 2)
    training.accelerator.load_state(training.accelerator.save_state("saved"))
    training.accelerator.end_training()
    lines = [json.loads(line) for path in Path("run").rglob("*.jsonl") for line in path.read_text().splitlines()]
    return [result, [line.get("step") for line in lines], [tracker.name for tracker in training.accelerator.trackers]]


def loaded_without_seeking():
    training = Training("plain")
    batches = training.begin(3)
    training.accelerator.load_state(training.accelerator.save_state("saved"))
    return pickle.dumps(training), batches


def go_on_skipping(training):
    return [x.tolist() for x, _ in paceline.skip_first_batches(training.loader, 3)]


def with_bare_copy():
    """What skorch keeps: the module apart from the accelerator's."""
    training = Training("plain")
    training.model = pickle.loads(pickle.dumps(training.accelerator.unwrap_model(training.model)))
    training.optimizer = training.accelerator.prepare(torch.optim.SGD(training.model.parameters(), 0.5))
    training.scheduler = torch.optim.lr_scheduler.StepLR(training.optimizer, 100)
    return pickle.dumps(training), None


def in_a_cycle():
    """The pickle reaches the accelerator while the model and the loader are half built."""
    training = Training("accumulated")
    batches = training.begin(3)
    training.accelerator.unwrap_model(training.model).owner = training.loader.dataset.owner = training.accelerator
    return pickle.dumps([training.loader, training.model, training]), batches


def optimizer_alone():
    training = Training("accumulated")
    batches = training.begin(3)
    return pickle.dumps([training.model, training.optimizer, training.scheduler]), batches


def go_on_in_another_accelerator(objects):
    training = Training("accumulated")
    training.model, training.optimizer, training.scheduler = objects
    return training.finish()


def loader_alone(kind, workers=0, **config):
    def make():
        accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(data_seed=3, **config))
        loader = zoo.prepare(accelerator, kind, num_workers=workers)
        batches = iter(loader)
        for _ in range(2):
            next(batches)
        return pickle.dumps(loader), batches

    return make


def read_on(loader):
    return [[zoo.as_list(batch) for batch in loader] for _ in range(2)]


def skipped_loaders():
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(data_seed=3))
    loaders = [zoo.prepare(accelerator, "shuffled"), DataLoader(range(9), 2)]
    return pickle.dumps([paceline.skip_first_batches(loader, 2) for loader in loaders]), None


def compat_objects():
    paceline.compat.activate()
    import accelerate
    from accelerate import data_loader, optimizer, scheduler

    training = Training("accumulated", kind=accelerate.Accelerator)
    batches = training.begin(3)
    shard = data_loader.BatchSamplerShard(torch.utils.data.BatchSampler(range(12), 2, False), 3, 1)
    loaders = [
        data_loader.DataLoaderShard(range(12), batch_sampler=shard),
        data_loader.DataLoaderShard(range(7), batch_size=2, use_stateful_dataloader=True),
        data_loader.DataLoaderDispatcher(range(7), batch_size=2),
        data_loader.SkipDataLoader(range(7), 1, batch_size=2),
        data_loader.prepare_data_loader(DataLoader(range(12), 2, True), None, 3, 1, use_seedable_sampler=True),
        data_loader.prepare_data_loader(DataLoader(zoo.Stream(), 2), None, 3, 1),
    ]
    own = optimizer.AcceleratedOptimizer(torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.5))
    others = [own, scheduler.AcceleratedScheduler(torch.optim.lr_scheduler.StepLR(own, 1), own)]
    others += [accelerate.PartialState(), training.accelerator.state]
    return pickle.dumps([training, loaders, others]), batches


def go_on_under_compat(objects):
    training, loaders, (optimizer, scheduler, partial_state, state) = objects
    result = training.finish()
    optimizer.step()
    shown = [scheduler.get_last_lr(), partial_state.num_processes, state.mixed_precision]
    return [result, [read_on(loader) for loader in loaders], shown]


def whole_numbers():
    """A model whose sums are exact, in bf16 too."""
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 4, bias=False))
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel()).view_as(parameter) ** 2 % 7.0 - 2
    model[3].weight = model[0].weight
    return model


def offloaded_models():
    cast = whole_numbers()[:3]
    paceline.hooks.attach_layerwise_casting_hooks(cast, torch.bfloat16, torch.float32)
    chained, _ = paceline.cpu_offload_with_hook(whole_numbers(), "cpu")
    paceline.hooks.add_hook_to_module(chained, paceline.hooks.AlignDevicesHook("cpu"), append=True)
    return pickle.dumps([paceline.cpu_offload(whole_numbers(), "cpu"), cast, chained]), None


def models_on_disk():
    """Such a pickle holds its files' paths and times, so it is stored with them."""
    Accelerator().save_model(whole_numbers(), "weights")
    places = {"0": "cpu", "1": "disk", "2": "cpu", "3": "cpu"}
    models = [
        paceline.disk_offload(whole_numbers(), HERE / "offloaded", "cpu"),
        paceline.load_checkpoint_and_dispatch(whole_numbers(), HERE / "weights", places, offload_folder=HERE / "spill"),
    ]
    run_models(models)
    files = {str(path): (path.read_bytes(), path.stat().st_mtime_ns) for path in Path().rglob("*") if path.is_file()}
    return pickle.dumps([files, pickle.dumps(models)]), None


def run_models_on_disk(stored):
    files, data = stored
    for name, (contents, written) in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(contents)
        os.utime(name, ns=(written, written))
    return run_models(pickle.loads(data))


def models_alone():
    mixed = Accelerator(mixed_precision="bf16").prepare(whole_numbers())
    plugin = paceline.FullyShardedDataParallelPlugin(
        activation_checkpointing=True, transformer_cls_names_to_wrap=["ReLU", "Linear"]
    )
    return pickle.dumps([mixed, Accelerator(fsdp_plugin=plugin).prepare(whole_numbers())]), None


def run_models(models):
    outputs = [model(torch.arange(4)) for model in models]
    return [[str(output.dtype), output.tolist()] for output in outputs]


def settings_objects():
    names = ["DataLoaderConfiguration", "ProjectConfiguration", "GradientAccumulationPlugin", "TorchDynamoPlugin"]
    names += ["AutocastKwargs", "DistributedDataParallelKwargs", "GradScalerKwargs", "InitProcessGroupKwargs"]
    names += ["ProfileKwargs", "ParallelismConfig", "FullyShardedDataParallelPlugin", "PartialState"]
    members = [paceline.DistributedType.FSDP, paceline.LoggerType.WANDB, paceline.CustomDtype.INT4]
    return pickle.dumps([*(getattr(paceline, name)() for name in names), *members, paceline.ResumeError("x")]), None


def sharded_accelerator():
    training = Training("fsdp")
    batches = training.begin(2)
    return pickle.dumps(training.accelerator), batches


def use_sharded_accelerator(accelerator):
    training = Training("plain", kind=lambda: accelerator)
    return training.finish()


PICKLES = {
    # The name: the processes that make it, the numbers of processes that load it, and the two functions.
    "fp16 with trackers": (1, [1], with_trackers, go_on_logging),
    "weighted window": (1, [1], in_mid_epoch("weighted", 4), go_on),
    "reproducible window": (1, [1], in_mid_epoch("reproducible", 5), go_on),
    "reproducible": (1, [3], in_mid_epoch("reproducible", 4), go_on),
    "stream": (1, [1, 3], in_mid_epoch("stream"), go_on),
    "ddp": (3, [1, 3], in_mid_epoch("plain", 2), go_on),
    "bare copy beside ddp": (3, [3], with_bare_copy, go_on),
    "bare copy": (1, [3], with_bare_copy, go_on),
    "cycle": (1, [1], in_a_cycle, lambda objects: go_on(objects[-1])),
    "loaded without seeking": (1, [1], loaded_without_seeking, go_on_skipping),
    "sharded": (2, [2], sharded_accelerator, use_sharded_accelerator),
    "optimizer": (1, [1], optimizer_alone, go_on_in_another_accelerator),
    "loader": (1, [1, 3], loader_alone("stateful sampler"), read_on),
    "stateful loader": (1, [1], loader_alone("shuffled", use_stateful_dataloader=True), read_on),
    "stream in workers": (1, [1], loader_alone("stateful stream", 2), read_on),
    "dataset with state": (1, [1], loader_alone("stateful dataset", 2), read_on),
    "loader subclass": (1, [1], loader_alone("subclass"), read_on),
    "skipped loaders": (1, [1], skipped_loaders, lambda loaders: list(map(read_on, loaders))),
    "compat": (1, [1], compat_objects, go_on_under_compat),
    "compat on two": (2, [2], compat_objects, go_on_under_compat),
    "offloaded models": (1, [1], offloaded_models, run_models),
    "models on disk": (1, [1], models_on_disk, run_models_on_disk),
    "models": (1, [1], models_alone, run_models),
    "settings": (1, [1], settings_objects, lambda objects: [type(one).__name__ for one in objects]),
}


def make_pickle(name, folder):
    os.chdir(folder)
    warnings.simplefilter("ignore")
    return PICKLES[name][2]()[0]


def use_pickle(name, data, folder):
    """What a copy goes on to give, and the warnings on the way."""
    os.chdir(folder)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", paceline.PacelineWarning)
        set_seed(7, device_specific=True)
        result = PICKLES[name][3](pickle.loads(data))
    return {"result": result, "warns": bool(caught)}


# Checkpoints and loader states

CHECKPOINTS = {
    # The name: the mode, the processes, and the steps before the save.
    "weighted window": ("weighted", 2, 2),
    "reproducible window": ("reproducible stream", 2, 3),
    "fp16": ("fp16", 1, 4),
    "sharded window": ("fsdp", 2, 3),
}
LOADER_STATES = [
    "shuffled",
    "generator",
    "buckets",
    "stateful sampler",
    "stateful dataset",
    "stateful stream",
    "stream",
]


def save_checkpoint(name, folder):
    mode, _, steps = CHECKPOINTS[name]
    training = Training(mode)
    batches = training.begin(steps)
    training.accelerator.save_state(folder)
    del batches


def resume_checkpoint(name, folder):
    training = Training(CHECKPOINTS[name][0], project_dir=folder)
    warnings.filterwarnings("ignore", "The run goes on with other settings.*: (torch|device) was")  # Another machine.
    assert training.accelerator.resume()
    return training.finish()


def loader_state(kind):
    loader = zoo.prepare(Accelerator(dataloader_config=DataLoaderConfiguration(data_seed=3)), kind, num_workers=2)
    batches = iter(loader)
    for _ in range(3):
        next(batches)
    return loader.state_dict()


def resume_loader(kind, state):
    loader = zoo.prepare(Accelerator(), kind, num_workers=2)
    loader.load_state_dict(state)
    return read_on(loader)


# Names and flags


def described(value):
    """A callable's parameters, a class's too with its public members, or an enumeration's members."""
    if inspect.isclass(value) and issubclass(value, enum.Enum):
        return {"members": {member.name: {} for member in value}}
    if not getattr(value, "__module__", "").startswith("paceline") or not callable(value):
        return {}
    description = {"pickled as": f"{value.__module__}:{value.__qualname__}"} if is_global(value) else {}
    if not (inspect.isclass(value) and issubclass(value, BaseException)):
        parameters = inspect.signature(value).parameters.values()
        description["parameters"] = [f"{one.name} {one.kind.name} {shown_default(one)}" for one in parameters]
    if inspect.isclass(value):
        own = [kind for kind in value.__mro__ if kind.__module__.startswith("paceline")]
        names = {name for kind in own for name in vars(kind) if not name.startswith("_")}
        members = {name: getattr(value, name, None) for name in sorted(names)}
        description["members"] = {
            name: described(one) if inspect.isroutine(one) else {} for name, one in members.items()
        }
    return description


def is_global(value):
    return getattr(sys.modules[value.__module__], getattr(value, "__qualname__", ""), None) is value


def shown_default(parameter):
    default = parameter.default
    if default is parameter.empty:
        return "required"
    return repr(default) if isinstance(default, int | float | str | tuple | None) else "optional"


def public_names():
    paceline.compat.activate()
    site = Path(paceline.compat.path())
    modules = [".".join(path.relative_to(site).with_suffix("").parts) for path in sorted(site.rglob("*.py"))]
    modules = [name.removesuffix(".__init__") for name in modules]
    modules += ["paceline", *(f"paceline.{name}" for name in ("big_modeling", "compat", "hooks", "launchers"))]
    modules += [f"paceline.{name}" for name in ("logging", "tracking", "utils")]
    found = {}
    for module in map(importlib.import_module, modules):
        names = getattr(module, "__all__", None) or [name for name in vars(module) if not name.startswith("_")]
        if module.__name__ == "paceline.launchers":
            names = ["debug_launcher", "notebook_launcher"]
        for name in sorted(names):
            value = getattr(module, name)
            if not inspect.ismodule(value):
                found[f"{module.__name__}:{name}"] = described(value)
    return found


def flags():
    """Each command's options, as its parser is given them."""
    from paceline.cli.main import main

    parsers = []
    argparse.ArgumentParser.parse_args = lambda parser, *_: parsers.append(parser) or sys.exit()
    try:
        main([])
    except SystemExit:
        return sorted(flags_of(parsers[0], "paceline"))


def flags_of(parser, command):
    for action in parser._actions:
        yield from (f"{command} {flag}" for flag in action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from flags_of(subparser, f"{command} {name}")


# Recording


def file_name(name):
    return name.replace(" ", "-")


@dataclasses.dataclass
class Recorder:
    folder: Path

    def write(self, name, value):
        (self.folder / f"{name}.json").write_text(json.dumps(value, separators=(",", ":")) + "\n")

    def record(self):
        self.folder.mkdir()
        self.write("names", ranks.run(1, public_names)[0])
        self.write("flags", ranks.run(1, flags)[0])
        digests = {f"{mode} on {size}": ranks.run(size, trained, mode)[0] for mode, size in MODES}
        self.write("digests", {"kernels": ranks.run(1, kernels)[0], **digests})
        self.write("pickles", {name: self.pickle(name) for name in PICKLES})
        self.write("checkpoints", {name: self.checkpoint(name) for name in CHECKPOINTS})
        states = {kind: ranks.run(1, loader_state, kind)[0] for kind in LOADER_STATES}
        (self.folder / "loader-states.pickle").write_bytes(pickle.dumps(states))
        self.write("loader-states", {kind: ranks.run(1, resume_loader, kind, states[kind])[0] for kind in states})

    def pickle(self, name):
        made_on, sizes, *_ = PICKLES[name]
        with tempfile.TemporaryDirectory() as scratch:
            data = ranks.run(made_on, make_pickle, name, scratch)[0]
        (self.folder / f"{file_name(name)}.pickle").write_bytes(data)
        results = {}
        for size in sizes:
            with tempfile.TemporaryDirectory() as scratch:
                results[size] = ranks.run(size, use_pickle, name, data, scratch)
        return results

    def checkpoint(self, name):
        size, folder = CHECKPOINTS[name][1], self.folder / file_name(name)
        ranks.run(size, save_checkpoint, name, folder)
        return ranks.run(size, resume_checkpoint, name, folder)[0]


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", ACCELERATE_USE_CPU="1", GLOO_SOCKET_IFNAME="lo")
    importlib.import_module("released").Recorder(Path(sys.argv[1]).absolute()).record()
