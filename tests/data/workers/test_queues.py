"""The queues between the loop and its workers."""

import gc
import multiprocessing
import os
import pickle
import queue
import random
import threading

import pytest
import torch
from torch.utils.data import DataLoader

from paceline import Accelerator
from paceline.data.workers import queues


def feeders():
    return {it for it in threading.enumerate() if it.name == "QueueFeederThread"}


@pytest.mark.parametrize("sizes", [[1], [4000], [1, 100, 4050, 4080, 4096], [1] * 20 + [200_000]], ids=str)
def test_messages_keep_their_order_and_put_never_waits_for_the_reader(sizes):
    choose, line = random.Random(0), queues.context_for(None).Queue()
    messages = [(number, bytes(choose.choice(sizes))) for number in range(5000 if sizes == [1] else 200)]
    got = []
    for number, message in enumerate(messages):  # Far more than a pipe holds.
        line.put(message)
        if number % 7 == 0:
            got.append(line.get(timeout=60))
    got += [line.get() for _ in range(len(messages) - len(got))]
    assert got == messages
    for options in ({"timeout": 0.01}, {"timeout": -1}, {"block": False}):
        with pytest.raises(queue.Empty):
            line.get(**options)
    line.close()


def test_loop_shares_the_gil_with_no_thread_that_sends_its_tickets():
    before = feeders()
    for _ in Accelerator().prepare(DataLoader(range(40), 2, num_workers=2, worker_init_fn=abs)):
        assert feeders() <= before
    for _ in DataLoader(range(4), 2, num_workers=1):
        assert feeders() - before


@pytest.mark.parametrize("persistent", [False, True])
def test_tickets_of_any_size_give_torchs_batches(persistent):
    order = [list(range(start, start + size)) for start, size in enumerate([1, 2, 50_000, 3, 1500, 1, 1, 40_000, 2])]
    options = {"batch_sampler": order, "num_workers": 2, "persistent_workers": persistent, "timeout": 10**5}
    loader = Accelerator().prepare(DataLoader(range(60_000), **options))
    for _ in range(2):
        assert [batch.tolist() for batch in loader] == order


def test_tensor_in_a_large_message_leaves_no_file_open():
    def send():
        line = queues.context_for(None).Queue()
        line.put((torch.arange(3), bytes(10_000)))
        assert line.get()[0].tolist() == [0, 1, 2]
        line.close()
        line.join_thread()

    def shared_files():
        gc.collect()
        links = [os.path.realpath(f"/proc/self/fd/{it}") for it in os.listdir("/proc/self/fd")]
        return sum("/torch_" in it for it in links)

    before = shared_files()
    for _ in range(8):
        send()
    assert shared_files() <= before + 1  # The last one's may be about to close.


def test_index_that_cannot_be_pickled_is_an_error_and_not_a_hang():
    class Key(int):
        pass

    with pytest.raises((AttributeError, pickle.PicklingError), match="Key"):
        list(Accelerator().prepare(DataLoader(range(4), batch_sampler=[[Key(0)]], num_workers=1)))


def test_context_with_queues_of_its_own_keeps_them():
    made = []

    class Own(type(multiprocessing.get_context("fork"))):
        def Queue(self):
            made.append(super().Queue())
            return made[-1]

    loader = Accelerator().prepare(DataLoader(range(6), 2, num_workers=2, multiprocessing_context=Own()))
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3], [4, 5]] and len(made) == 3
