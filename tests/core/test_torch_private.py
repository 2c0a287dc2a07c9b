"""Each of these fails when torch changes a private name that Paceline uses."""

import os
import pickle
import signal
from datetime import timedelta

import pytest
import ranks
import torch
import torch.distributed as dist
from loops import network
from torch.utils.data import DataLoader, get_worker_info

from paceline import Accelerator
from paceline.core import torch_private


@pytest.mark.parametrize(
    ("kind", "layouts"), [(torch_private.FixedBuckets, 1), (torch.nn.parallel.DistributedDataParallel, 2)]
)
def test_buckets_are_fixed_from_the_first_step_where_ddps_are_not(kind, layouts):
    def work():
        dist.init_process_group("gloo")
        model, steps = kind(network(), bucket_cap_mb=0.002, gradient_as_bucket_view=True), []

        def note(state, bucket):
            steps[-1].append(tuple(tuple(it.shape) for it in bucket.parameters()))
            return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

        model.register_comm_hook(None, note)
        for _ in range(3):
            steps.append([])
            model(torch.randn(4, 6)).sum().backward()
        assert torch_private.FixedBuckets.has_gradients_in_buckets(model)
        return steps

    steps = ranks.run(2, work)[0]
    assert len(set(map(tuple, steps))) == layouts
    assert len(steps[-1]) > 1 and (1, 40) in steps[-1][0], "the last layer's gradients leave first"


def test_group_gives_its_store_and_timeout():
    def work():
        dist.init_process_group("gloo", timeout=timedelta(seconds=33))
        torch_private.default_store().add("count", 1)
        dist.barrier()
        return torch_private.default_store().add("count", 0), torch_private.timeout_seconds(dist.group.WORLD)

    assert ranks.run(2, work) == [(2, 33)] * 2


@pytest.mark.parametrize("factor", [1.0, float("inf")])
def test_scaler_tells_of_overflow(factor):
    scaler, weight = torch.amp.GradScaler("cpu"), torch.nn.Parameter(torch.ones(()))
    optimizer = torch.optim.Adam([weight], fused=True)
    assert not torch_private.has_scaled(scaler)
    scaler.scale(weight * factor).backward()
    scaler.step(optimizer)
    assert (torch_private.has_scaled(scaler), torch_private.found_overflow(scaler, optimizer)) == (True, factor > 1)


def test_compiled_wrapper_gives_its_module():
    first, second = torch.nn.Identity(), torch.nn.Identity()
    compiled = torch.compile(first, backend="eager")
    assert (torch_private.compiled_original(compiled), torch_private.compiled_original(first)) == (first, None)
    assert torch_private.compiled_original(torch_private.compiled_like(compiled, second)) is second


def test_sparse_parts_are_not_coalesced_and_pin_walks_a_batch():
    class Pinnable:
        def pin_memory(self):
            return "pinned"

    indices, values = torch_private.sparse_parts(torch.sparse_coo_tensor([[1, 1]], [2, 3], (4,), check_invariants=True))
    assert (indices.tolist(), values.tolist()) == ([[1, 1]], [2, 3])
    assert torch_private.pin({0: [Pinnable()]}) == {0: ["pinned"]}


def show_seed(worker):
    torch_private.show_to_worker(seed=42)


def report(samples):
    return get_worker_info().seed, os.getpid()


def test_workers_can_be_told_left_behind_and_stopped():
    loader = DataLoader(range(2), num_workers=1, worker_init_fn=show_seed, collate_fn=report, persistent_workers=True)
    iterator = iter(loader)
    seed, pid = next(iterator)
    assert (seed, len(pickle.loads(pickle.dumps(torch_private.without_workers(loader))))) == (42, 2)
    assert torch_private.dead_workers(iterator) == []
    torch_private.stop_workers(iterator)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, signal.SIGCONT)


def test_tensors_of_any_layout_go_into_a_new_row():
    tensors = [torch.rand(2, 3).t(), torch.rand(()), torch.rand(0, 2), torch.rand(1).expand(4)]
    row = torch_private.flatten([*tensors, torch.ones(2)])
    assert row.tolist() == [value for it in tensors for value in it.flatten().tolist()] + [1, 1]
    assert torch_private.flatten([row, row[:0]]).data_ptr() != row.data_ptr()


def test_parameters_come_in_torchs_order():
    class Hiding(torch.nn.Linear):
        def named_parameters(self, *_, **__):
            return iter([("bias", self.bias)])

    shared = torch.nn.Linear(1, 1, bias=False)
    model = torch.nn.ModuleDict({"a": network(), "b": torch.nn.Sequential(shared, network()), "c": shared, "d": None})
    model.own, model.a.outer = torch.nn.Parameter(torch.ones(1)), model
    for module in (model, Hiding(1, 1), torch.jit.script(torch.nn.Sequential(shared))):
        assert list(map(id, torch_private.parameters_in(module))) == list(map(id, module.parameters()))


def test_optimizers_own_zero_grad_is_called():
    class Keeping(torch.optim.SGD):
        def zero_grad(self, set_to_none=False):
            super().zero_grad(set_to_none)

    parameter = torch.ones(1, requires_grad=True)
    for kind, want in [(Keeping, [0.0]), (torch.optim.SGD, None)]:
        parameter.grad = torch.ones(1)
        Accelerator().prepare(kind([parameter])).zero_grad()
        assert (None if parameter.grad is None else parameter.grad.tolist()) == want


def test_closed_summary_writer_begins_a_new_file(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(tmp_path)
    writer.close()
    for _ in range(2):
        torch_private.open_event_file(writer)
        assert len(os.listdir(tmp_path)) == 2
    writer.close()
