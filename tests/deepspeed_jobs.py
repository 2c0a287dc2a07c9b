"""Jobs with DeepSpeed configs, which run alike on Paceline and on the real Accelerate and DeepSpeed.

As a script, it records what the real ones give, in `deepspeed_recorded.json`. That needs DeepSpeed and a C++ compiler:

    DS_ACCELERATOR=cpu pip install --no-build-isolation deepspeed
    DS_ACCELERATOR=cpu torchrun --nproc_per_node 2 tests/deepspeed_jobs.py
"""

import json
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

RECORDED = Path(__file__).with_name("deepspeed_recorded.json")
UPDATES = 8


def config(stage, zero=None, **keys):
    sizes = {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": 2}
    buckets = {"reduce_bucket_size": 1e4, "allgather_bucket_size": 1e4}
    return sizes | {"zero_optimization": {"stage": stage} | buckets | (zero or {})} | keys


def section(kind, **params):
    return {"type": kind, "params": params}


OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
AUTO_RATES = {"warmup_min_lr": "auto", "warmup_max_lr": "auto", "warmup_num_steps": "auto"}
AUTO_ADAMW = section("AdamW", lr="auto", weight_decay="auto")
AUTO_DECAY = section("WarmupDecayLR", total_num_steps="auto", **AUTO_RATES)
LOOPS = {
    "stage 0": config(0, gradient_clipping=0.5),
    "stage 1": config(1, gradient_clipping="auto"),
    "stage 2 without a word of clipping": config(2),
    "stage 3 without clipping": config(3, gradient_clipping=0),
    "stage 3 offloaded": config(3, OFFLOAD, optimizer=AUTO_ADAMW, scheduler=AUTO_DECAY),
    "Adam decays as AdamW": config(2, optimizer=section("Adam", lr=0.02, betas=[0.8, 0.9], weight_decay=0.5)),
    "Adam with an L2 penalty": config(2, optimizer=section("Adam", lr=0.02, weight_decay=0.5, adam_w_mode=False)),
    "AdamW has no decay": config(1, optimizer=section("AdamW", lr=0.05), scheduler=section("WarmupLR", **AUTO_RATES)),
    "torch's AdamW has one": config(3, optimizer=section("AdamW", lr=0.05, torch_adam=True)),
    "torch's own": config(
        0, optimizer=section("SGD", lr=0.1, momentum=0.9), scheduler=section("StepLR", step_size=3, gamma=0.5)
    ),
    "only a scheduler": config(2, scheduler=section("WarmupCosineLR", total_num_steps="auto", warmup_num_steps=2)),
    "bf16 at stage 2": config(2, bf16={"enabled": True}, optimizer=AUTO_ADAMW),
    "bf16 at stage 3": config(3, bf16={"enabled": True}, optimizer=AUTO_ADAMW),
}
AUTO = {"gradient_accumulation_steps": "auto", "gradient_clipping": "auto", "bf16": {"enabled": "auto"}}
TRAINERS = {
    "stage 2": config(2, **AUTO),
    "stage 3 with its optimizer and scheduler": config(
        3,
        optimizer=section("AdamW", lr="auto", betas="auto", eps="auto", weight_decay="auto"),
        scheduler=AUTO_DECAY,
        **AUTO,
    ),
}
CYCLE = {"cycle_min_lr": 0.1, "cycle_max_lr": [0.5, 0.9], "cycle_first_step_size": 4}
SCHEDULES = [
    section("WarmupLR", warmup_num_steps=4),
    section("WarmupLR", warmup_min_lr=[0.1, 0.2], warmup_max_lr=1.0, warmup_num_steps=1, warmup_type="linear"),
    section("WarmupDecayLR", warmup_num_steps=3, total_num_steps=9),
    section("WarmupDecayLR", warmup_min_lr=0.1, warmup_max_lr=1.0, warmup_num_steps=5, total_num_steps=5),
    section("WarmupCosineLR", warmup_min_ratio=0.1, warmup_num_steps=4, cos_min_ratio=0.2, total_num_steps=10),
    section("LRRangeTest", lr_range_test_step_size=3, lr_range_test_step_rate=2.0),
    section("LRRangeTest", lr_range_test_step_size=3, lr_range_test_staircase=True),
    section("OneCycle", **CYCLE, decay_step_size=2, decay_lr_rate=0.5, decay_mom_rate=0.01),
    section("OneCycle", **CYCLE, cycle_second_step_size=6, cycle_first_stair_count=2, cycle_second_stair_count=3),
]
OVERFLOWS = [letter == "x" for letter in "x.xx....x.......x.x.xxx....."]
LOSS_SCALES = [
    {"initial_scale_power": 8, "loss_scale_window": 3, "hysteresis": hysteresis, "consecutive_hysteresis": in_a_row}
    for hysteresis, in_a_row in ((1, False), (2, False), (2, True))
]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 1))


def samples(count):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(1))
    return TensorDataset(inputs, 2 * inputs.sum(1, keepdim=True))


def loop(library, given):
    """Each update's loss on this rank, and the norm of its gradient."""
    accelerator = library.Accelerator(deepspeed_plugin=library.DeepSpeedPlugin(hf_ds_config=given))
    dtype = torch.bfloat16 if "bf16" in given else torch.float32
    model = network().to(dtype)
    loader = DataLoader(samples(UPDATES * 2 * 2 * 3), 3)
    make = library.utils.DummyOptim if "optimizer" in given else torch.optim.AdamW
    objects = [model, optimizer := make(model.parameters(), lr=0.03, weight_decay=0.1), loader]
    if "scheduler" in given:
        objects.append(library.utils.DummyScheduler(optimizer, total_num_steps=2 * UPDATES, warmup_num_steps=3))
    model, optimizer, loader, *schedulers = accelerator.prepare(*objects)
    record = []
    for inputs, targets in loader:
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(inputs.to(dtype)).float(), targets)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                record.append([loss.item(), float(accelerator.clip_grad_norm_(model.parameters(), float("inf")))])
            for stepped in (optimizer, *schedulers):
                stepped.step()
            optimizer.zero_grad()
    return record


def trainer(folder, given, **arguments):
    import trainers
    import transformers

    transformers.logging.set_verbosity_error()
    settings = {"max_steps": UPDATES, "logging_steps": 1, "learning_rate": 0.02, "warmup_steps": 3, "weight_decay": 0.3}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_grad_norm": 0.4}
    settings |= {"save_strategy": "no", "train_sampling_strategy": "sequential", "dataloader_pin_memory": False}
    args = transformers.TrainingArguments(
        str(folder), report_to=[], disable_tqdm=True, deepspeed=given, **settings | arguments
    )
    rows = [{"input_ids": trainers.tokens(row)} for row in range(32)]
    job = transformers.Trainer(trainers.network(0.0), args, trainers.collate, rows)
    job.remove_callback(transformers.PrinterCallback)
    return job


def logged(job):
    job.train()
    return [[entry["loss"], entry["grad_norm"]] for entry in job.state.log_history if "loss" in entry]


def curve(make):
    """The rates and betas of two groups, before each of 14 updates."""
    groups = [{"params": nn.Linear(1, 1).parameters(), "lr": rate} for rate in (0.3, 0.7)]
    optimizer = torch.optim.AdamW(groups)
    scheduler = make(optimizer)
    points = []
    for _ in range(14):
        points.append([value for group in optimizer.param_groups for value in (group["lr"], *group["betas"])])
        optimizer.step()
        scheduler.step()
    return points


def _real_scales(keys):
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

    scaler = DynamicLossScaler(
        init_scale=2 ** keys["initial_scale_power"],
        scale_window=keys["loss_scale_window"],
        min_scale=1,
        delayed_shift=keys["hysteresis"],
        consecutive_hysteresis=keys["consecutive_hysteresis"],
    )
    return [scaler.update_scale(overflow) or scaler.cur_scale for overflow in OVERFLOWS]


def _record():
    import accelerate
    import deepspeed
    from deepspeed.runtime import lr_schedules

    def afresh(job, *args):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        return job(*args)

    # Without a GPU, Accelerate finds no back end for DeepSpeed, and takes each rank for the only one.
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)
    recorded = {"versions": {library.__name__: library.__version__ for library in (deepspeed, accelerate, torch)}}
    recorded["loops"] = {name: afresh(loop, accelerate, given) for name, given in LOOPS.items()}
    with tempfile.TemporaryDirectory() as folder:
        recorded["trainers"] = {name: logged(afresh(trainer, folder, given)) for name, given in TRAINERS.items()}
    recorded["schedules"] = [
        curve(lambda optimizer, one=one: getattr(lr_schedules, one["type"])(optimizer, **one["params"]))
        for one in SCHEDULES
    ]
    recorded["loss scales"] = list(map(_real_scales, LOSS_SCALES))
    if torch.distributed.get_rank() == 0:
        lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in recorded.items())
        RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    _record()
