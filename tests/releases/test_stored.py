"""What a release stored opens in every later one. The files under stored/ are never written again."""

import pickle
from pathlib import Path

import pytest
import ranks
import torch
import zoo
from loops import Job, flat, network
from saving import Holder
from torch.utils.data import DataLoader

from paceline import Accelerator, DataLoaderConfiguration, FullyShardedDataParallelPlugin
from paceline.storage.manifest import VERSION

STORED = Path(__file__).parents[1] / "stored"


class Script:
    """On 2 processes, this script's first three batches and a `save_state` made stored/v1 and, sharded, stored/v2.

    stored/v3 is a download of the project that it made in a bucket, with a frozen weight and `save_frozen_once`.
    """

    def __init__(self, folder, version):
        config = DataLoaderConfiguration(data_seed=0)
        self.accelerator = Accelerator(
            project_dir=folder,
            gradient_accumulation_steps=2,
            dataloader_config=config,
            fsdp_plugin=FullyShardedDataParallelPlugin() if version == 2 else None,
        )
        self.layer = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(self.layer.weight)
        if version == 3:
            self.layer.bias = torch.nn.Parameter(torch.tensor([0.0 if str(folder).startswith("/") else 7.0]), False)
            self.accelerator.project_configuration.save_frozen_once = True
        optimizer = torch.optim.SGD(self.layer.parameters(), 1.0, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2], 0.5)
        loaders = [
            DataLoader(range(16), 2, shuffle=True),
            DataLoader(range(zoo.N), 2, sampler=zoo.Counting()),
            DataLoader(zoo.RestartingStream(), 2),
        ]
        self.model, self.optimizer, self.scheduler, *self.loaders = self.accelerator.prepare(
            self.layer, optimizer, scheduler, *loaders
        )
        self.holder = Holder({"rank": self.accelerator.process_index})
        self.accelerator.register_for_checkpointing(self.holder)

    def steps(self):
        for batches in zip(*self.loaders, strict=False):
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(self.model(batches[0].float()[:, None]).mean())
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
            yield [batch.tolist() for batch in batches]


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_stored_checkpoint_goes_on_like_the_run_that_wrote_it(version):
    def work(folder):
        script = Script(folder, version)
        if folder:
            script.holder.state = None
            script.accelerator.resume()
        steps = list(script.steps())
        return (
            steps[-1],
            len(steps),
            script.layer(torch.ones(1)).item(),
            script.accelerator.updates,
            script.holder.state,
        )

    for whole, resumed in zip(ranks.run(2, work, None), ranks.run(2, work, STORED / f"v{version}"), strict=True):
        assert resumed == (whole[0], 1, *whole[2:])


def job_after_three_batches():
    """Pickling this made stored/job.pickle."""
    job = Job(model=lambda: network(noisy=False), gradient_accumulation_steps=2)
    batches = iter(job.train)
    for _ in range(3):
        job.step(*next(batches))
    return job, batches


def test_stored_pickle_goes_on_like_the_run_that_wrote_it(tmp_path):
    job, batches = job_after_three_batches()
    for batch in batches:
        job.step(*batch)
    stored = pickle.loads((STORED / "job.pickle").read_bytes())
    for batch in stored.train:
        stored.step(*batch)
    stored.evaluate()
    stored.accelerator.load_state(stored.accelerator.save_state(tmp_path))
    torch.testing.assert_close(flat(stored.model), flat(job.model))
    assert stored.accelerator.updates == job.accelerator.updates == 5
