"""A micro-batch with a block for each of several models, and an update in several phases."""

import itertools

import pytest
import ranks
import torch
from loops import digest
from torch import nn
from torch.utils.data import DataLoader

from paceline import Accelerator, CheckpointWarning, ConfigurationError, set_seed


def networks(norm=False):
    set_seed(0)
    critic, maker = (
        nn.Sequential(nn.Linear(2, 4), *[nn.BatchNorm1d(4)] * norm, nn.Tanh(), nn.Linear(4, n)) for n in (1, 2)
    )
    return critic, maker, torch.optim.Adam(critic.parameters(), 0.1), torch.optim.Adam(maker.parameters(), 0.1)


def data(count=16):
    return torch.randn(count, 2, generator=torch.Generator().manual_seed(1))


def gan(folder=None, norm=False, draws=False, pause=lambda accelerator: None, **settings):
    accelerator = Accelerator(project_dir=folder, **settings)
    critic, maker, *optimizers, loader = accelerator.prepare(*networks(norm), DataLoader(data(), 2))
    if folder:
        accelerator.resume()
    for _ in accelerator.epochs(2):
        for real in loader:
            with accelerator.accumulate(critic):
                fake = maker(real + draws * torch.randn(2, 2)).detach()
                accelerator.backward((critic(fake) - critic(real)).mean(), inputs=list(critic.parameters()))
                optimizers[0].step()
                optimizers[0].zero_grad()
            noise = draws * torch.randn(2, 2)
            with accelerator.accumulate(maker):
                accelerator.backward(-critic(maker(real + noise)).mean(), inputs=list(maker.parameters()))
                optimizers[1].step()
                optimizers[1].zero_grad()
            pause(accelerator)
    return critic, maker, accelerator.updates


def plain_gan(steps, simultaneous):
    critic, maker, *optimizers = networks()
    for _, window in itertools.product(range(2), data().split(2 * steps)):
        for number, real in enumerate(window.split(2), 1):
            ((critic(maker(real).detach()) - critic(real)).mean() / steps).backward()
            if number == steps and not simultaneous:
                optimizers[0].step()
            (-critic(maker(real)).mean() / steps).backward(inputs=list(maker.parameters()))
        for optimizer in optimizers[not simultaneous :]:
            optimizer.step()
        critic.zero_grad()
        maker.zero_grad()
    return critic, maker


@pytest.mark.parametrize(
    ("settings", "steps", "simultaneous"),
    [
        ({}, 1, False),
        ({"gradient_accumulation_steps": 2}, 2, False),
        ({"global_batch_size": 4}, 2, False),
        ({"global_batch_size": 2, "reproducible": True}, 1, False),
        ({"global_batch_size": 8, "reproducible": True}, 4, True),
    ],
)
def test_two_blocks_are_one_micro_batch(settings, steps, simultaneous):
    def work():
        *models, updates = gan(**settings)
        for model, expected in zip(models, plain_gan(steps, simultaneous), strict=True):
            # The critic's last bias has no gradient but rounding errors, which Adam makes large.
            torch.testing.assert_close(list(model.parameters())[:3], list(expected.parameters())[:3], atol=1e-4, rtol=0)
        return updates

    assert ranks.run(1, work) == [16 // steps]


def test_reproducible_gan_has_the_same_bits_on_any_number_of_ranks_and_after_a_resume(tmp_path):
    def bits(folder=None, saves=False):
        count = itertools.count()

        def pause(accelerator):
            if saves:
                accelerator.save_state(tmp_path / str(next(count)) / "saved")

        *models, _ = gan(folder, True, True, pause, global_batch_size=6, reproducible=True)
        return [digest(model) for model in models]

    (expected,) = ranks.run(1, bits, None, True)
    assert ranks.run(1, bits, tmp_path / "3") == [expected]
    for size in (2, 3):
        assert ranks.run(size, lambda: (bits(), bits(tmp_path / "2"))) == [(expected, expected)] * size


def test_reproducible_run_refuses_two_blocks_for_one_model():
    def work():
        accelerator = Accelerator(global_batch_size=4, reproducible=True)
        critic, *_, loader = accelerator.prepare(*networks(), DataLoader(data(), 2))
        with pytest.raises(ConfigurationError, match="once for each model"):
            for real, _ in ((real, turn) for real in loader for turn in range(2)):
                with accelerator.accumulate(critic):
                    accelerator.backward(critic(real).mean())

    ranks.run(1, work)


def test_global_batch_size_refuses_micro_batches_from_two_loaders():
    accelerator = Accelerator(global_batch_size=4)
    critic, *_, first, second = accelerator.prepare(*networks(), DataLoader(data(), 2), DataLoader(data(8), 2))
    sources = [iter(first), iter(second)]
    with pytest.raises(ConfigurationError, match="several loaders"):
        for real in map(next, sources):
            with accelerator.accumulate(critic):
                accelerator.backward(critic(real).mean())


class Sharp(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def climb(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["home"] = parameter.data.clone()
            parameter.data.add_(parameter.grad.sign(), alpha=0.01)
        self.zero_grad()

    def descend(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = self.state[parameter]["home"] - 0.1 * parameter.grad
        self.zero_grad()

    def norm(self):
        return sum(parameter.grad.norm() for parameter in self.param_groups[0]["params"])

    def step(self):
        self.descend()


def sharp_run(folder, second, stop=None, unwrapped=False):
    accelerator = Accelerator(project_dir=folder)
    model = networks()[1]
    model, optimizer, loader = accelerator.prepare(
        model, Sharp(model.parameters()), DataLoader(data(), 2, shuffle=True)
    )
    optimizer = optimizer.optimizer if unwrapped else optimizer
    accelerator.resume()
    for number, batch in enumerate(loader, 1):
        accelerator.backward(model(batch).square().mean())
        optimizer.norm()
        optimizer.climb()
        accelerator.backward(model(batch).square().mean())
        getattr(optimizer, second)()
        accelerator.checkpoint(every=2)
        if number == stop:
            break
    accelerator.end_training()
    return digest(model), accelerator.updates


@pytest.mark.parametrize("second", ["descend", "step"])
def test_update_in_two_phases_counts_once_and_resumes(tmp_path, second):
    assert sharp_run(tmp_path / "stopped", second, stop=5)[1] == 5
    assert [path.name for path in sorted(tmp_path.glob("stopped/checkpoints/*"))] == ["checkpoint_0", "checkpoint_1"]
    assert sharp_run(tmp_path / "stopped", second) == sharp_run(tmp_path / "whole", second)


def test_steps_past_the_prepared_optimizer_are_warned(tmp_path):
    with pytest.warns(CheckpointWarning, match="sees none"):
        sharp_run(tmp_path, "descend", unwrapped=True)
