"""A counter of the script's own is warned of, and the counters that Paceline offers in its place are exact."""

import itertools
import pickle
from types import SimpleNamespace

import pytest
import ranks
import scripts
import torch
from scripts import faults, forever, run

from paceline import Accelerator, ConfigurationError, DataError
from paceline.loop.variables import on_device, placed


def over_range(accelerator, script):
    loader = script.numbers(0, 3)
    accelerator.resume()
    for _ in range(3):
        for batch in loader:
            script.train(batch)
            assert accelerator.updates  # Reading this must not turn the warning off.
            script.save()


def over_range_saving_after_each_epoch(accelerator, script):
    loader = script.numbers(0, 3)
    accelerator.resume()
    for _epoch in range(3):
        for batch in loader:
            script.train(batch)
        script.save()


def over_an_attribute(accelerator, script):
    loader = script.numbers(0, 3)
    state = SimpleNamespace(epoch=0)
    accelerator.resume()
    while state.epoch < 3:
        for batch in loader:
            script.train(batch)
            script.save()
        state.epoch += 1


def counting_steps(accelerator, script):
    loader = script.numbers(0, 3)
    accelerator.resume()
    step = 0
    for batch in forever(loader):
        if step >= 7:
            break
        script.train(batch)
        step += 1  # noqa: SIM113
        script.save()


def steps_in_a_range(accelerator, script):
    batches = forever(script.numbers(0, 5))
    accelerator.resume()
    for _ in accelerator.epochs(2):
        for _step in range(3):
            script.train(next(batches))
            if accelerator.updates % 3 == 2:
                script.save()


def enumerating(accelerator, script):
    loader = script.numbers(0, 8)
    accelerator.resume()
    for _ in accelerator.epochs(3):
        for number, batch in enumerate(loader):
            if number == 3:
                break
            script.train(batch)
            script.save()


@pytest.mark.parametrize(
    "loop",
    [over_range, over_range_saving_after_each_epoch, over_an_attribute, counting_steps, steps_in_a_range, enumerating],
)
def test_just_the_resumes_that_a_counter_spoils_are_warned_with_the_remedy(loop, tmp_path):
    whole, _ = run(loop, tmp_path, True)
    outcomes = []
    for place, done in whole.saved:
        resumed, warned = run(loop, place, False)
        assert all("accelerator.enumerate(loader)" in message or "epochs(n)" in message for message in warned)
        outcomes.append((resumed.seen != whole.seen[done:], bool(warned)))
    assert all(differs == is_warned for differs, is_warned in outcomes), outcomes
    assert any(differs for differs, _ in outcomes)


def from_a_restored_start(accelerator, script):
    loader = script.numbers(0, 3)
    kept = accelerator.variables(epoch=0)
    accelerator.resume()
    for epoch in range(kept.epoch, 3):
        kept.epoch = epoch
        for batch in loader:
            script.train(batch, epoch)
            script.save()


def from_a_restored_start_with_new_loaders(accelerator, script):
    kept = accelerator.variables(epoch=0)
    accelerator.resume()
    for epoch in range(kept.epoch, 4):
        kept.epoch = epoch
        for batch in script.numbers(100 * epoch, 2):
            script.train(batch)
            script.save()


def with_steps(accelerator, script):
    first, second = script.numbers(0, 3), script.numbers(100, 2)
    accelerator.resume()
    for loader, limit in [(first, 4), (first, 8), (second, 13)]:
        for batch in accelerator.steps(loader, limit):
            script.train(batch)
            script.save()
    assert accelerator.updates == 13


def with_enumerate(accelerator, script):
    loader = script.numbers(0, 8)
    accelerator.resume()
    for _ in accelerator.epochs(3):
        for index, batch in accelerator.enumerate(loader):
            if index == 3:
                break
            script.train(batch, index)
            script.save()
        script.save()


def with_variables(accelerator, script):
    loader = script.numbers(0, 3)
    accelerator.resume()
    kept = accelerator.variables(total=0.0, means=[], epochs=0)
    for _ in accelerator.epochs(3):
        kept.total = 0.0
        kept.epochs += 1
        for batch in loader:
            kept.total += batch.item()
            script.train(kept.total, kept.epochs, *kept.means)
            script.save()
        kept.means.append(kept.total / 3)
        script.save()


@pytest.mark.parametrize("size", [1, 3])
def test_remedies_are_exact(size, tmp_path):
    loops = [from_a_restored_start, from_a_restored_start_with_new_loaders, with_steps, with_enumerate, with_variables]
    found = ranks.run(size, lambda: {loop.__name__: faults(loop, tmp_path / loop.__name__)[:2] for loop in loops})
    assert found == [{loop.__name__: [] for loop in loops}] * size


def test_steps_goes_on_in_the_epoch_and_ends_with_a_whole_update(tmp_path):
    script = scripts.Script(tmp_path, gradient_accumulation_steps=2)
    loader = script.numbers(0, 6)
    for limit in (1, 3, 3):
        for batch in script.accelerator.steps(loader, limit):
            script.train(batch)
    assert sorted(int(values[0]) for values in script.seen) == list(range(6))


def test_steps_refuses_what_would_never_end(tmp_path):
    script = scripts.Script(tmp_path)
    with pytest.raises(DataError, match="never reach 5"):
        list(script.accelerator.steps(script.numbers(0, 2), 5))
    with pytest.raises(ConfigurationError, match="a loader that prepare"):
        script.accelerator.enumerate([1, 2])


def test_variables_go_into_a_pickle(tmp_path):
    accelerator = scripts.Script(tmp_path).accelerator
    accelerator.variables(best=1.0).added = torch.ones(2)
    copy = pickle.loads(pickle.dumps(accelerator)).variables(best=5.0, new=3)
    assert (copy.best, copy.added.tolist(), copy.new) == (1.0, [1.0, 1.0], 3)


def test_only_the_variables_tensors_that_were_on_a_device_go_back_to_one():
    def values(device):
        return {"sums": {"own": torch.ones(2, device=device), "host": [torch.ones(1)]}, "mean": torch.ones(()), "n": 3}

    loaded = placed(values("cpu"), on_device(values("meta")), torch.device("meta"))
    assert loaded["sums"]["own"].is_meta and loaded["sums"]["host"][0].is_cpu
    assert loaded["mean"].is_cpu and loaded["n"] == 3


@pytest.mark.gpu
def test_running_sum_on_a_gpu_goes_on_after_a_resume(tmp_path):
    def work():
        first = Accelerator(project_dir=tmp_path)
        first.variables(loss=torch.ones((), device=first.device), counts=torch.ones(2))
        first.save_state(tmp_path / "saved")
        second = Accelerator(project_dir=tmp_path)
        run = second.variables(loss=0.0)
        second.load_state(tmp_path / "saved")
        run.loss += torch.ones((), device=second.device)
        assert (run.loss.item(), run.loss.device, run.counts.is_cpu) == (2.0, second.device, True)

    ranks.on_gpus(work)


@pytest.mark.parametrize("stop", [4, 5, 6, 7])
def test_pickle_from_inside_an_epoch_goes_on_in_that_epoch(stop, tmp_path):
    def train(script, loaders, stop=None):
        for epoch in script.accelerator.epochs(3):
            look = next(iter(loaders[0]))
            for batch in itertools.chain(*loaders):
                script.train(batch, epoch, look)
                if len(script.seen) == stop:
                    return pickle.dumps((script, loaders))
        return [values[:-1] for values in script.seen]

    def start():
        script = scripts.Script(tmp_path)
        return script, [script.numbers(0, 2), script.numbers(100, 2)]

    assert train(*pickle.loads(train(*start(), stop))) == train(*start())
