"""Real processes, killed or out of disk space at every file operation of a save."""

import errno
import itertools
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest
import ranks
import torch
from saving import Holder, numbered

from paceline import Accelerator, CheckpointError
from paceline.storage import coordination

CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod"}


class Counter:
    """Every part of its checkpoint holds the same number, so a mixture of two saves shows."""

    def __init__(self, folder, mode):
        self.folder = None if mode == "numbered" else folder
        self.accelerator = accelerator = Accelerator(
            **(numbered(folder, 1) if mode == "numbered" else {"project_dir": folder})
        )
        model = torch.nn.Linear(1, 1, bias=False)
        _, self.optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
        self.weight, self.holder = model.weight, Holder()
        accelerator.register_for_checkpointing(self.holder)

    def save(self, number, **options):
        torch.nn.init.constant_(self.weight, number)
        self.optimizer.param_groups[0]["lr"], self.holder.state = number, (number, self.accelerator.process_index)
        self.accelerator.save_state(self.folder, **options)
        self.accelerator.wait_for_checkpoint()

    def load(self):
        self.accelerator.resume()
        number = self.weight.item()
        assert (self.optimizer.param_groups[0]["lr"], self.holder.state) == (
            number,
            (number, self.accelerator.process_index),
        )
        return number


def before_each_operation(action):
    """Call `action` before each change to the file system, and each message of a save's meeting."""

    def audit(event, arguments):
        if event in CHANGES or (event == "open" and isinstance(arguments[2], int) and arguments[2] & os.O_ACCMODE):
            action(event)

    def wrap(owner, name):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: (action(name), original(*args, **kwargs))[1])

    sys.addaudithook(audit)
    for owner, name in [
        (os, "fsync"),
        (coordination.SaveCoordinator, "post"),
        (coordination.SaveCoordinator, "read"),
    ]:
        wrap(owner, name)


def save_and_die(folder, mode, victim, at, blocking):
    counter, count = Counter(folder, mode), itertools.count()
    if counter.accelerator.process_index == victim:
        before_each_operation(lambda _: next(count) == at and os.kill(os.getpid(), signal.SIGKILL))
    counter.save(2, blocking=blocking)


def recover(folders, mode):
    found = []
    for folder in folders:
        counter = Counter(folder, mode)
        found.append(counter.load())
        counter.accelerator.wait_for_everyone()
        counter.save(3)
        assert Counter(folder, mode).load() == 3
        assert not list(folder.rglob(".paceline*")), "leftovers"
        assert len(list(folder.rglob("state.safetensors"))) == 1
        assert (folder / "notes.txt").read_text() == "mine"
    return found


@pytest.mark.parametrize(("size", "victim"), [(1, 0), (2, 0), (2, 1)])
@pytest.mark.parametrize("mode", ["fixed", "numbered"])
def test_kill_at_any_operation_leaves_the_old_or_the_new_checkpoint(tmp_path, mode, size, victim):
    ranks.run(size, lambda: Counter(tmp_path / "first", mode).save(1))
    (tmp_path / "first" / "notes.txt").write_text("mine")
    folders = []
    for at in itertools.count():
        folders.append(shutil.copytree(tmp_path / "first", tmp_path / str(at)))
        if ranks.run(size, save_and_die, folders[-1], mode, victim, at, at % 2 == 0, may_die="all") == [None] * size:
            break
    found = ranks.run(size, recover, folders, mode)[0]
    assert len(found) > (25 if victim == 0 else 5)
    assert set(found) == {1, 2}
    assert victim or found == sorted(found), "there is one commit"


@pytest.mark.parametrize("mode", ["fixed", "numbered"])
def test_full_disk_at_any_operation_is_reported_and_loses_nothing(tmp_path, mode):
    def work():
        Counter(tmp_path / "first", mode).save(1)
        (tmp_path / "first" / "notes.txt").write_text("mine")
        left, folders = [None], []

        def run_out(operation):
            if left[0] is not None and operation not in ("os.remove", "os.rmdir"):
                left[0] -= 1
                if left[0] < 0:
                    raise OSError(errno.ENOSPC, "No space left on device")

        before_each_operation(run_out)
        for at in itertools.count():
            folders.append(shutil.copytree(tmp_path / "first", tmp_path / str(at)))
            counter, left[0] = Counter(folders[-1], mode), at
            try:
                counter.save(2)
                break
            except CheckpointError as error:
                assert "No space left" in str(error)
            finally:
                left[0] = None
        return recover(folders, mode)

    (found,) = ranks.run(1, work)
    assert found == sorted(found) and set(found) == {1, 2}


def test_write_that_the_kernel_cuts_short_fails_on_every_rank(tmp_path):
    def work():
        counter = Counter(tmp_path, "numbered")
        counter.save(1)
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limit[1]))
        with pytest.raises(CheckpointError, match="too large"):
            counter.save(2)
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        first = counter.load()
        counter.save(3)
        return first, counter.load(), len(os.listdir(tmp_path / "checkpoints"))

    assert ranks.run(2, work) == [(1, 3, 1)] * 2


def test_data_is_synced_before_the_commit_and_old_files_go_after_it(tmp_path):
    def work():
        counter, events, fsync = Counter(tmp_path, "numbered"), [], os.fsync
        counter.save(1)
        os.fsync = lambda file: (events.append(("sync", Path(os.readlink(f"/proc/self/fd/{file}")).name)), fsync(file))
        sys.addaudithook(
            lambda event, it: event in ("os.rename", "os.remove") and events.append((event, Path(it[0]).name))
        )
        counter.save(2)
        return events

    (events,) = ranks.run(1, work)
    commit = events.index(("sync", ".paceline.commit"))
    assert all(event == "sync" for event, _ in events[: commit + 2])
    assert {name for _, name in events[:commit]} >= set(os.listdir(tmp_path / "checkpoints/checkpoint_1"))
    assert events[commit + 1][1].startswith(".paceline.new-")
    removal = events.index(("os.rename", "paceline.json"))
    assert events[removal - 2 : removal] == [("sync", "checkpoints"), ("os.remove", ".paceline.commit")]
