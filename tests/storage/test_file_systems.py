"""File systems that lack calls, fail, or are slow, and two jobs on one. The faults are put into real processes."""

import datetime
import errno
import itertools
import os
import shutil
import signal
import stat
import threading
import time
from pathlib import Path

import pytest
import ranks
import safetensors.torch
import torch
from saving import numbered
from test_crashes import Counter, before_each_operation

from paceline import Accelerator, CheckpointError, ConfigurationError, InitProcessGroupKwargs
from paceline.core import system
from paceline.storage import local_files, tensor_files


def failing(monkeypatch, names, code, when=lambda _: True):
    def replace(real):
        def call(first, *rest, **options):
            if when(first):
                raise OSError(code, os.strerror(code))
            return real(first, *rest, **options)

        return call

    for name in names.split():
        monkeypatch.setattr(os, name, replace(getattr(os, name)))


LIMITS = {
    "no permissions or times": ("chmod utime", errno.EPERM),
    "no syncing of folders": ("fsync", errno.EINVAL, lambda file: stat.S_ISDIR(os.fstat(file).st_mode)),
    "closed parent": ("open listdir scandir", errno.EACCES, lambda path: str(path).endswith("parent")),
    "no renaming of folders": ("rename replace", errno.EMFILE, os.path.isdir),
    "no renaming": ("rename replace", errno.ENOSYS),
}


@pytest.mark.parametrize("mode", ["fixed", "numbered"])
@pytest.mark.parametrize("limit", LIMITS)
def test_saves_work_without_the_call(tmp_path, monkeypatch, limit, mode):
    folder = tmp_path / "parent/run"
    with monkeypatch.context() as patches:
        failing(patches, *LIMITS[limit])
        counter = Counter(folder, mode)
        for number in (1, 2):
            counter.save(number)
        counter.accelerator.save_model(torch.nn.Linear(1, 1), folder / "model")
        assert Counter(folder, mode).load() == 2
    assert [path.name for path in tmp_path.rglob(".*")] == [".paceline-model.json"]
    assert len(list(tmp_path.rglob("state.safetensors"))) == 1


def test_file_system_that_cannot_sync_is_refused_before_training(tmp_path, monkeypatch):
    failing(monkeypatch, "fsync", errno.ENOSYS)
    with pytest.raises(ConfigurationError, match="no save there would be safe"):
        Accelerator(project_dir=tmp_path / "run")
    assert not os.listdir(tmp_path)


def by_copies(order):
    """Renames as a mounted bucket makes them: each file is copied whole, and then deleted."""
    real = os.rename

    def rename(source, target):
        if os.path.isdir(source):
            os.mkdir(target)
            for name in order(sorted(os.listdir(source))):
                rename(Path(source, name), Path(target, name))
            return os.rmdir(source)
        copy = f"{os.environ['COPIES']}/{os.getpid()}"
        shutil.copyfile(source, copy)
        real(copy, target)
        return os.unlink(source)

    os.rename = os.replace = rename


@pytest.mark.parametrize(("mode", "order"), [("fixed", list), ("numbered", list), ("numbered", reversed)])
def test_kill_inside_a_rename_that_is_not_atomic_loses_nothing(tmp_path, mode, order):
    def save_and_die(folder, at):
        counter, count = Counter(folder, mode), itertools.count()
        by_copies(order)
        before_each_operation(lambda event: event == "os.remove" and next(count) == at and os._exit(9))
        counter.save(2)

    Counter(tmp_path / "first", mode).save(1)
    for at in itertools.count():
        folder = shutil.copytree(tmp_path / "first", tmp_path / str(at))
        if ranks.run(1, save_and_die, folder, at, may_die="all", env={"COPIES": tmp_path}) == [None]:
            break
        counter = Counter(folder, mode)
        assert counter.load() == 2
        counter.save(3)
        assert counter.load() == 3 and not list(folder.rglob(".paceline*"))
        assert len(list(folder.rglob("state.safetensors"))) == 1
    assert at > 6


def test_new_folder_appears_only_when_it_is_whole(tmp_path):
    def save_and_die(folder, at):
        counter, count = Counter(folder / "step-1", "fixed"), itertools.count()
        before_each_operation(lambda _: next(count) == at and os._exit(9))
        counter.save(1, blocking=at % 2 == 0)

    for at in itertools.count():
        (folder := tmp_path / str(at)).mkdir()
        if ranks.run(1, save_and_die, folder, at, may_die="all") == [None]:
            break
        if list(folder.glob("step-*")):
            assert Counter(folder / "step-1", "fixed").load() == 1
        Counter(folder / "step-1", "fixed").save(2)
        assert os.listdir(folder) == ["step-1"]
    assert at > 10


def test_commit_that_release_0_1_0_left_unfinished_loads_and_is_finished(tmp_path):
    Counter(tmp_path / "run", "fixed").save(1)
    Counter(tmp_path / "new", "fixed").save(2)
    (tmp_path / "new").rename(tmp_path / "run/.paceline.committed")
    counter = Counter(tmp_path / "run", "fixed")
    assert counter.load() == 2
    counter.save(3)
    assert counter.load() == 3 and not list(tmp_path.rglob(".paceline*"))


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EACCES])
@pytest.mark.parametrize(("calls", "name"), [("scandir", "checkpoints"), ("lstat", "paceline.json")])
def test_failure_to_look_on_one_rank_is_not_absence(tmp_path, calls, name, code):
    def work():
        accelerator = Accelerator(project_dir=tmp_path)
        accelerator.checkpoint()
        accelerator.end_training()
        if accelerator.is_last_process:
            failing(pytest.MonkeyPatch(), calls, code, lambda path: str(path).endswith(name))
        with pytest.raises(CheckpointError, match=os.strerror(code)):
            accelerator.resume()

    ranks.run(2, work)


def test_disk_that_is_slower_than_the_timeout_fails_no_save(tmp_path):
    def work():
        accelerator = Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=datetime.timedelta(seconds=4))])
        accelerator.prepare(torch.nn.Linear(1, 1))
        write = local_files.write
        local_files.write = lambda path, chunks: time.sleep(5 * path.name.startswith("model")) or write(path, chunks)
        accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)

    ranks.run(2, work)


def test_second_job_is_refused_until_the_first_has_ended_or_died(tmp_path):
    def job(ending):
        accelerator = Accelerator(project_dir=tmp_path)
        if ending == "refused":
            with pytest.raises(CheckpointError, match="Another job is saving"):
                accelerator.checkpoint(every=100)
            return accelerator.resume()
        accelerator.checkpoint()
        accelerator.wait_for_checkpoint()
        if not os.fork():  # A worker that outlives its job.
            time.sleep(5)
        os._exit(9)

    first = Accelerator(project_dir=tmp_path)
    saved = first.checkpoint()
    first.wait_for_checkpoint()
    assert ranks.run(2, job, "refused") == [saved] * 2
    first.end_training()
    ranks.run(1, job, "dies", may_die="all")
    assert first.project_configuration.iteration == 1
    successor = Accelerator(project_dir=tmp_path)
    assert successor.checkpoint().endswith("checkpoint_2")
    successor.end_training()


@pytest.mark.parametrize("mode", ["fixed", "numbered"])
def test_without_locks_a_job_notices_anothers_save(tmp_path, monkeypatch, mode):
    monkeypatch.setattr(system, "lock_folder", lambda folder: os.open(folder / "none", os.O_RDONLY))
    counter = Counter(tmp_path, mode)
    counter.save(1)
    ranks.run(1, lambda: Counter(tmp_path, mode).save(2))
    with pytest.raises(CheckpointError, match="Another job is saving"):
        counter.save(3)
    assert counter.load() == 2


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("mode", ["fixed", "numbered"])
def test_resume_beside_a_job_that_is_saving_gets_whole_saves(tmp_path, mode, size):
    def read():
        counter = Counter(tmp_path, mode)
        numbers = []
        for _ in range(40):
            counter.accelerator.resume()
            numbers.append(counter.weight.item())
            assert counter.optimizer.param_groups[0]["lr"] == counter.holder.state[0] == numbers[-1]
        return numbers

    saver, has_read = Counter(tmp_path, mode), threading.Event()
    saver.save(0)

    def save():
        for number in itertools.takewhile(lambda _: not has_read.wait(0.02), itertools.count(1)):
            saver.save(number)

    thread = threading.Thread(target=save)
    thread.start()
    try:
        found = ranks.run(size, read)
    finally:
        has_read.set()
        thread.join()
    assert found == [sorted(found[0])] * size


def test_rotation_and_replacement_read_no_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr("paceline.storage.manifest.Entry.of_file", None)
    for mode in ("fixed", "numbered"):
        counter = Counter(tmp_path / mode, mode)
        for number in range(3):
            counter.save(number)
        assert len(list((tmp_path / mode).rglob("state.safetensors"))) == 1


def test_exit_after_a_signal_does_not_wait_for_the_rotation(tmp_path):
    def work():
        accelerator = Accelerator(**numbered(tmp_path))
        batches = iter(accelerator.prepare(torch.utils.data.DataLoader(range(9))))
        next(batches)
        accelerator.checkpoint(keep=1)
        accelerator.wait_for_checkpoint()
        unlink = os.unlink
        os.unlink = lambda path: time.sleep(1000 * str(path).endswith(".safetensors")) or unlink(path)
        next(batches)
        signal.raise_signal(signal.SIGTERM)
        accelerator.checkpoint(keep=1)

    assert ranks.run(1, work, may_die="all", seconds=60) == [75]
    accelerator = Accelerator(project_dir=tmp_path)
    accelerator.checkpoint(keep=1)
    accelerator.end_training()
    assert os.listdir(tmp_path / "checkpoints") == ["checkpoint_2"]


def test_files_of_tensors_are_those_of_the_library():
    tensors = {f"é{dtype}": (torch.arange(6) % 2).to(dtype).view(2, 3) for dtype in tensor_files._NAMES}
    tensors |= {"empty": torch.ones(0, 2), "scalar": torch.tensor(3.0), "long": torch.rand(700_000)}
    theirs = safetensors.torch.save(tensors, {"format": "pt"})
    assert b"".join(tensor_files.chunks_of(tensors, "any.safetensors")) == theirs
    read = tensor_files.tensors_in(torch.frombuffer(bytearray(theirs), dtype=torch.uint8))
    assert safetensors.torch.save({key: one.clone() for key, one in read.items()}, {"format": "pt"}) == theirs
