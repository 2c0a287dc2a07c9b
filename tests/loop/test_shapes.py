"""Loops of shapes that the generated ones lack."""

import gc
import itertools
import os
import queue
import signal
import threading

import pytest
import ranks
import scripts
import torch
from scripts import Numbers, ahead, faults, forever, run
from torch.utils.data import DataLoader, Subset

from paceline import Accelerator, ConfigurationError, ResumeError, set_seed


def saving_after_each_file(accelerator, script):
    accelerator.resume()
    for _ in accelerator.epochs(2):
        for file in torch.randperm(3):
            for batch in script.numbers(100 * int(file), 2):
                script.train(batch)
            script.save()


def more_files_than_the_journal_keeps_whole(accelerator, script):
    accelerator.resume()
    for _ in accelerator.epochs(1):
        for file in range(45):
            for batch in script.numbers(10 * file, 2):
                script.train(batch)
                if file in (0, 20, 40, 44):
                    script.save()


def warm_up_and_cool_down(accelerator, script):
    first, main, last = (script.numbers(100 * at, 2) for at in range(3))
    accelerator.resume()
    for batch in first:
        script.train(batch)
        script.save()
    noise = torch.rand(())
    for limit in (2, 3):
        for _ in accelerator.epochs(limit):
            for batch in main:
                script.train(batch, noise)
                script.save()
    noise = torch.rand(())
    for batch in last:
        script.train(batch, noise)
        script.save()


def mixing_at_random(accelerator, script):
    sources = [forever(script.numbers(100 * at, 3)) for at in range(2)]
    accelerator.resume()
    while accelerator.updates < 14:
        script.train(next(sources[int(torch.randint(2, ()))]))
        script.save()


def restarting_by_hand(accelerator, script):
    loader = script.numbers(0, 2)
    accelerator.resume()
    noise = torch.rand(())
    batches = iter(loader)
    while accelerator.updates < 7:
        try:
            batch = next(batches)
        except StopIteration:
            batches = iter(loader)
            batch = next(batches)
        script.train(batch, noise)
        script.save()


def chained_beside_another(accelerator, script):
    first = script.numbers(0, 3)
    others = itertools.chain.from_iterable(itertools.repeat(script.numbers(100, 2)))
    accelerator.resume()
    for _ in accelerator.epochs(3):
        for a, b in zip(first, others, strict=False):
            script.train(a, b)
            script.save()


def reading_ahead_across_epochs(accelerator, script):
    loader = script.numbers(0, 4)
    accelerator.resume()
    for batch in ahead(forever(loader), 2):
        if accelerator.updates >= 11:
            break
        script.train(batch)
        script.save()


def reading_ahead_across_loaders(accelerator, script):
    loaders = script.numbers(0, 4), script.numbers(100, 4)
    accelerator.resume()
    for _ in accelerator.epochs(2):
        for batch in ahead(itertools.chain(*loaders), 1):
            script.train(batch)
            script.save()


def reading_ahead_into_copies(accelerator, script):
    def copies(loader):
        waiting = None
        for batch in loader:
            copy = batch.clone()
            if waiting is not None:
                yield waiting
            waiting = copy
        if waiting is not None:
            yield waiting

    loader = script.numbers(0, 4)
    accelerator.resume()
    for _ in accelerator.epochs(2):
        for batch in accelerator.progress(copies(loader), disable=True):
            script.train(batch)
            script.save()


def zipping_to_the_longest(accelerator, script):
    loaders = [script.numbers(100 * at, count) for at, count in enumerate((3, 2, 5))]
    accelerator.resume()
    for _ in accelerator.epochs(2):
        for batches in itertools.zip_longest(*loaders):
            script.train(*(batch for batch in batches if batch is not None))
            script.save()


def reading_all_ahead(accelerator, script):
    loader = script.numbers(0, 4)
    accelerator.resume()
    for _ in accelerator.epochs(2):
        for batch in list(loader):
            script.train(batch)
            script.save()


def fetching_in_the_middle_of_a_step(accelerator, script):
    batches = forever(script.numbers(0, 3))
    accelerator.resume()
    batch = next(batches)
    while accelerator.updates < 8:
        with accelerator.accumulate(script.model):
            script.seen.append(batch.item())
            loss = script.model(batch / 10).square().sum()
            batch = next(batches)
            accelerator.backward(loss)
            script.optimizer.step()
            script.optimizer.zero_grad()
        script.save()


def lowering_the_rate(accelerator, script):
    loaders = script.numbers(0, 2), script.numbers(100, 2)
    scheduler = torch.optim.lr_scheduler.StepLR(script.optimizer.optimizer, 3, 0.5)
    accelerator.register_for_checkpointing(scheduler)
    accelerator.resume()
    for _ in accelerator.epochs(3):
        script.optimizer.param_groups[0]["lr"] *= 0.9
        for loader in loaders:
            for batch in loader:
                script.train(batch)
                script.save()
            scheduler.step()


def taking_several_and_training_on_each(accelerator, script):
    loader = script.numbers(0, 7)
    accelerator.resume()
    for _ in accelerator.epochs(2):
        batches = iter(loader)
        while chunk := list(itertools.islice(batches, 3)):
            for batch in chunk:
                script.train(batch)
                script.save()


def joining_pairs(accelerator, script):
    loader = script.numbers(0, 6)
    accelerator.resume()
    for _ in accelerator.epochs(2):
        batches = iter(loader)
        while (first := next(batches, None)) is not None:
            script.train(first, next(batches))
            script.save()


def joining_in_a_generator(accelerator, script):
    def joined(batches):
        while parts := list(itertools.islice(batches, 3)):
            yield sum(parts)

    loader = script.numbers(0, 4)
    accelerator.resume()
    for epoch in accelerator.epochs(3):
        for batch in joined(iter(loader)):
            script.train(batch)
            if epoch:
                script.save()


def skipping_batches(accelerator, script):
    loader = script.numbers(0, 8)
    first = int(next(iter(loader)))
    accelerator.resume()
    for _ in accelerator.epochs(2):
        for batch in loader:
            if int(batch) % 3 == first % 3:
                continue
            script.train(batch)
            script.save()


def changing_the_model_on_the_way(accelerator, script):
    loader = script.numbers(0, 3)
    norm = accelerator.prepare(torch.nn.BatchNorm1d(1, affine=False))
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.ExponentialLR(script.optimizer, 0.5))
    accelerator.resume()
    for epoch in accelerator.epochs(3):
        if epoch:
            scheduler.step()
        for batch in loader:
            norm(torch.stack([batch, -batch, batch]))
        for batch in loader:
            script.train(batch, accelerator.unwrap_model(norm).running_mean, scheduler.get_last_lr()[0])
            script.save()


def growing(accelerator, script):
    dataset = Subset(Numbers(0, 100), range(2))
    loader = accelerator.prepare(DataLoader(dataset, shuffle=True))
    accelerator.resume()
    for epoch in accelerator.epochs(3):
        dataset.indices = range((2 + epoch) * accelerator.num_processes)
        for batch in loader:
            script.train(batch)
            script.save()
        script.save()


def validating_under_a_seed(accelerator, script):
    loader, validation = script.numbers(0, 2), script.numbers(100, 3)
    kept = accelerator.variables(score=0.0)
    accelerator.resume()
    for _ in accelerator.epochs(4):
        for batch in loader:
            script.train(batch, kept.score)
            script.save()
        with torch.random.fork_rng():
            torch.manual_seed(1)
            score = float(sum(validation))
        assert kept.score in (0.0, score)
        kept.score = score


def seeding_each_epoch(accelerator, script):
    loader = script.numbers(0, 3)
    accelerator.resume()
    for epoch in accelerator.epochs(3):
        set_seed(epoch)
        loader.set_epoch(10 + 2 * epoch)
        total = sum(loader)
        for batch in loader:
            script.train(batch, total)
            script.save()


LOOPS = [
    saving_after_each_file,
    more_files_than_the_journal_keeps_whole,
    warm_up_and_cool_down,
    mixing_at_random,
    restarting_by_hand,
    chained_beside_another,
    reading_ahead_across_epochs,
    reading_ahead_across_loaders,
    reading_ahead_into_copies,
    zipping_to_the_longest,
    reading_all_ahead,
    fetching_in_the_middle_of_a_step,
    lowering_the_rate,
    taking_several_and_training_on_each,
    joining_pairs,
    joining_in_a_generator,
    skipping_batches,
    changing_the_model_on_the_way,
    growing,
    validating_under_a_seed,
    seeding_each_epoch,
]


@pytest.mark.parametrize("loop", LOOPS)
def test_loop_resumes_from_each_save(loop, tmp_path):
    assert faults(loop, tmp_path) == []


@pytest.mark.parametrize("loop", [chained_beside_another, reading_ahead_across_loaders, growing])
def test_loop_resumes_inside_windows_on_three_ranks(loop, tmp_path):
    assert ranks.run(3, lambda: faults(loop, tmp_path, gradient_accumulation_steps=2)) == [[]] * 3


def unguarded_prefetcher(loader):
    is_first = True
    for batch in loader:
        if not is_first:
            yield waiting  # noqa: F821
        is_first = False
        waiting = batch
    yield waiting


def looking_at_the_first(loader):
    batches = iter(loader)
    return itertools.chain([next(batches)], batches)


@pytest.mark.parametrize("batches_of", [unguarded_prefetcher, looking_at_the_first])
def test_checkpoint_waits_where_an_empty_pass_would_crash_the_reader(tmp_path, batches_of):
    def loop(accelerator, script):
        loader = script.numbers(0, 3)
        accelerator.resume()
        for _ in accelerator.epochs(2):
            for batch in batches_of(loader):
                script.train(batch)
                script.checkpoint()

    assert faults(loop, tmp_path) == []
    assert [done for _, done in run(loop, tmp_path / "again", True)[0].saved] == [1, 2, 4, 5, 6]


@pytest.mark.parametrize("method", ["checkpoint", "save"])
def test_round_over_iterators_is_saved_at_its_end_or_warned(tmp_path, method):
    def loop(accelerator, script):
        loaders = script.numbers(0, 3), script.numbers(100, 4)
        accelerator.resume()
        for _ in accelerator.epochs(2):
            iterators = list(map(iter, loaders))
            while iterators:
                for batches in list(iterators):
                    if (batch := next(batches, None)) is None:
                        iterators.remove(batches)
                        continue
                    script.train(batch)
                    getattr(script, method)()

    if method == "checkpoint":
        assert faults(loop, tmp_path) == []
    else:
        assert "Save after that loop" in run(loop, tmp_path, True)[1][0]


def test_save_that_takes_a_lap_to_be_over_too_early_is_warned(tmp_path):
    def loop(accelerator, script):
        first, second = script.numbers(0, 2), script.numbers(100, 2)
        accelerator.resume()
        while accelerator.updates < 4:
            for batch in first:
                script.train(batch)
            script.save()
            for batch in second:
                script.train(batch)

    assert "would repeat a pass" in run(loop, tmp_path, True)[1][0]


def test_thread_that_reads_ahead_loses_no_batch(tmp_path):
    def loop(accelerator, script):
        loader = accelerator.prepare(DataLoader(range(6), shuffle=True))
        accelerator.resume()
        for _ in accelerator.epochs(2):
            waiting = queue.Queue()
            reader = threading.Thread(target=lambda waiting=waiting: [*map(waiting.put, loader), waiting.put(None)])
            reader.start()
            reader.join()
            while (batch := waiting.get()) is not None:
                script.train(batch)
                script.save()

    assert faults(loop, tmp_path) == []


def test_journal_does_not_grow_with_the_passes(tmp_path):
    def size(passes, in_epochs):
        script = scripts.Script(tmp_path / f"{passes} {in_epochs}")
        loaders = [script.accelerator.prepare(DataLoader(range(2))) for _ in range(3)]
        script.accelerator.resume()
        for _ in script.accelerator.epochs(1) if in_epochs else [0]:
            for number in range(passes):
                torch.rand(())
                next(iter(loaders[2]))
                for batch in loaders[number % 2]:
                    script.train(batch)
                    if len(script.seen) == 2 * passes:
                        script.save()
        return (script.saved[0][0] / "saved" / "process_0.safetensors").stat().st_size

    for in_epochs in (False, True):
        assert size(400, in_epochs) < size(100, in_epochs) + 1000


def test_script_that_departs_from_its_journal_is_told_where(tmp_path):
    def loop(accelerator, script):
        loaders = [script.numbers(0, 3), script.numbers(100, 3)]
        resumed = accelerator.resume()
        for _ in accelerator.epochs(1):
            for batch in loaders[bool(resumed)]:
                script.train(batch)
                script.save()

    whole, _ = run(loop, tmp_path, True)
    _, (message,) = run(loop, whole.saved[0][0], False)
    assert "departs here" in message and "loader 0, in test_script_that_departs" in message


def test_pass_that_only_the_resumed_run_makes_is_warned(tmp_path):
    def loop(accelerator, script):
        loader = script.numbers(0, 4)
        if accelerator.resume():
            sum(loader)
        while accelerator.updates < 8:
            for batch in loader:
                script.train(batch)
                script.save()

    whole, _ = run(loop, tmp_path, True)
    _, (message,) = run(loop, whole.saved[0][0], False)
    assert "rest of the interrupted pass" in message


def test_save_in_an_inner_loop_whose_body_has_trained_is_warned(tmp_path):
    def loop(accelerator, script):
        outer, inner = script.numbers(0, 2), script.numbers(100, 2)
        for a in outer:
            script.train(a)
            for b in inner:
                script.train(b)
                script.save()

    assert "cannot enter the middle of a body" in run(loop, tmp_path, True)[1][0]


def test_first_save_of_a_loop_that_joins_batches_in_a_generator_is_warned(tmp_path):
    def loop(accelerator, script):
        batches = iter(script.numbers(0, 6))
        for a, b in ((a, next(batches)) for a in batches):
            script.train(a, b)
            script.save()

    assert ["repeats them" in message for message in run(loop, tmp_path, True)[1]] == [True]


def test_loop_whose_reading_ahead_looks_like_skipping_is_warned(tmp_path):
    def loop(accelerator, script):
        loader, waiting = script.numbers(0, 6), None
        accelerator.resume()
        for batch in loader:
            if waiting is not None:
                script.train(waiting)
                script.save()
            waiting = batch.clone()

    whole, _ = run(loop, tmp_path, True)
    assert "keeps only copies" in run(loop, whole.saved[0][0], False)[1][0]


def test_draws_that_the_journal_cannot_place_are_warned(tmp_path):
    def loop(accelerator, script):
        first, second = script.numbers(0, 3), script.numbers(100, 3)
        accelerator.resume()
        for batch in ahead(first, 1):
            script.train(batch)
            torch.rand(())
        noise = torch.rand(())
        for batch in second:
            script.train(batch, noise)
            script.save()

    whole, _ = run(loop, tmp_path, True)
    _, (message,) = run(loop, whole.saved[0][0], False)
    assert "drawn other random numbers" in message


def test_dataset_that_does_not_grow_as_it_did_is_refused(tmp_path):
    whole, _ = run(growing, tmp_path, True)
    script = scripts.Script(whole.saved[4][0])
    loader = script.accelerator.prepare(DataLoader(Subset(Numbers(0, 100), range(2)), shuffle=True))
    script.accelerator.resume()
    with pytest.raises(ResumeError, match="3 samples, but this one has 2"):
        [list(loader) for _ in script.accelerator.epochs(3)]


@pytest.mark.parametrize("first_call", [1, 5])
@pytest.mark.parametrize("wrap", [lambda loader: loader, lambda loader: (batch for batch in loader)])
def test_cycle_is_refused_at_the_first_call_to_save_and_trains_without_one(tmp_path, first_call, wrap):
    script = scripts.Script(tmp_path)
    batches = itertools.cycle(wrap(script.numbers(0, 3)))
    for batch in itertools.islice(batches, first_call):
        script.train(batch)
    with pytest.raises(ConfigurationError, match=r"itertools\.cycle.*accelerator\.steps"):
        script.accelerator.checkpoint(every=1000)
    script.accelerator.end_training()


@pytest.mark.parametrize("size", [1, 3])
def test_loop_without_an_optimizer_counts_batches(tmp_path, size):
    def predict(signal_at=None):
        accelerator = Accelerator(project_dir=tmp_path)
        loader = accelerator.prepare(DataLoader(range(10 * size)))
        accelerator.resume()
        total, seen, saves = int(sum(loader)), [], []
        try:
            for batch in loader:
                seen.append((batch.item() // size, total))
                if len(seen) == signal_at:
                    os.kill(os.getpid(), signal.SIGTERM)
                saves += [len(seen)] * bool(accelerator.checkpoint(every=3))
        except SystemExit:
            accelerator.wait_for_checkpoint()
        return seen, saves

    for (first, saves), (second, _) in zip(ranks.run(size, predict, 7), ranks.run(size, predict), strict=True):
        assert saves == [3, 6]
        assert first + second == [(number, first[0][1]) for number in range(10)]


def test_collecting_another_accelerator_changes_no_window():
    other = Accelerator()
    extras = forever(other.prepare(DataLoader(range(3))))
    del other
    gc.collect()
    accelerator = Accelerator(gradient_accumulation_steps=4)
    ends = []
    for number, _ in enumerate(accelerator.prepare(DataLoader(range(12))), 1):
        next(extras)
        with accelerator.accumulate():
            ends += [number] * accelerator.sync_gradients
    assert ends == [4, 8, 12]


def test_passes_are_alike_just_under_the_same_seed():
    loader = Accelerator().prepare(DataLoader(Numbers(0, 6), shuffle=True))

    def one_pass(seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        return tuple(map(float, loader))

    passes = [one_pass(1), one_pass(), one_pass(2), one_pass(1), one_pass(), one_pass(2)]
    assert [passes.index(batches) for batches in passes] == [0, 1, 2, 0, 4, 2]
