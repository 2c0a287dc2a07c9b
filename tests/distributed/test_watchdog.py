"""Which waits lead to a hang report. tests/launch/test_launch_hangs.py has the reports of launched jobs."""

import re
import sys
import threading
import time

import pytest
import ranks
import torch
from launches import wait_until

from paceline import Accelerator
from paceline.distributed import objects, watchdog
from paceline.distributed.process import Runtime

END_OF_REPORT = "The job goes on"


def gather(accelerator, folder):
    accelerator.gather(torch.ones(1))


def receive(accelerator, folder):
    """A message from rank 1, as a dispatched batch is one. torch's counters do not show this wait."""
    runtime = Runtime()
    if runtime.rank != 1:
        objects.Channel(runtime, 1).receive()
        return
    for peer in (0, 2):
        channel = objects.Channel(runtime, peer)
        channel.send(channel.pack("batch"))
        channel.wait()


def save_state(accelerator, folder):
    """The ranks meet in the job's store, with no collective."""
    accelerator.save_state(folder / "saved")


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """For each call: the report on three ranks, of which rank 1 makes that call only after the report."""
    folder = tmp_path_factory.mktemp("hangs")
    log = folder / "stderr"

    def reports_on(call):  # On a busy machine a rank can be a second late elsewhere, which is rightly reported too.
        complete = log.read_text().split(END_OF_REPORT)[:-1]
        return [report for report in complete if f", in {call.__name__}\n" in report and "wait_until" in report]

    def work():
        accelerator = Accelerator()
        with log.open("a") as sys.stderr:
            for call in (gather, receive, save_state):
                accelerator.wait_for_everyone()
                if accelerator.process_index == 1:
                    wait_until(lambda call=call: reports_on(call))
                call(accelerator, folder)
        sys.stderr = sys.__stderr__

    log.touch()
    ranks.run(3, work, env={"PACELINE_HANG_REPORT": 1, "ACCELERATE_USE_CPU": 1})
    return {call.__name__: reports_on(call)[0] for call in (gather, receive, save_state)}


@pytest.mark.parametrize("call", ["gather", "receive", "save_state"])
def test_report_names_the_ranks_that_wait_and_the_one_that_does_not(reports, call):
    assert re.search(r"Paceline: process [02] has waited \d+ s", reports[call])
    assert f"\nProcesses 0, 2: waiting in {call}()\n" in reports[call]
    assert "\nProcess 1: busy\n" in reports[call]


def test_only_the_training_threads_wait_counts_and_it_ends_with_its_block():
    def work():
        Accelerator()
        (watcher,) = [thread for thread in threading.enumerate() if thread.name == "paceline-watchdog"]
        entered = threading.Event()

        def wait_in_the_background():
            with watchdog.waiting():
                entered.set()
                time.sleep(100)

        threading.Thread(target=wait_in_the_background, daemon=True).start()
        entered.wait()
        assert not watcher._is_in_an_uncounted_wait()
        with pytest.raises(KeyError), watchdog.waiting():
            with watchdog.waiting():
                assert watcher._is_in_an_uncounted_wait()
            assert watcher._is_in_an_uncounted_wait()
            raise KeyError
        assert not watcher._is_in_an_uncounted_wait()

    ranks.run(2, work)
