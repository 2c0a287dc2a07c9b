"""Which tensors count as tied."""

import pytest
import ranks
import torch

from paceline import Accelerator
from paceline.core.ties import identity

OTHER_VALUES = {
    "copy": lambda tensor: tensor.clone(),
    "first rows": lambda tensor: tensor[:1],
    "transpose": lambda tensor: tensor.T,
    "conjugate": lambda tensor: tensor.conj(),
    "other dtype": lambda tensor: tensor.view(torch.float64),
}


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tensor_is_tied_to_another_object_for_the_same_values(device):
    tensor = torch.ones(2, 2, device=device)
    assert identity(tensor) == identity(tensor.detach()) == identity(torch.nn.Parameter(tensor))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("kind", OTHER_VALUES)
def test_tensor_is_not_tied_to_other_values(device, kind):
    tensor = torch.ones(2, 2, dtype=torch.complex64, device=device)
    other = OTHER_VALUES[kind](tensor)
    assert identity(tensor) != identity(other)


@pytest.mark.parametrize("make", [lambda: torch.ones(0), lambda: torch.eye(2).to_sparse()], ids=["empty", "sparse"])
def test_tensor_without_plain_memory_is_tied_only_to_itself(make):
    first = make()
    second = make()
    assert len({identity(first), identity(first), identity(second)}) == 2


def test_sharded_tensor_is_tied_to_its_detach_and_not_to_its_local_part():
    def work():
        from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh

        Accelerator(cpu=True)
        tensor = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Replicate()])
        return identity(tensor) == identity(tensor.detach()), identity(tensor) == identity(tensor.to_local())

    assert ranks.run(2, work) == [(True, False)] * 2
