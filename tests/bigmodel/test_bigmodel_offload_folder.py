"""The offload folder and its index."""

import accelerate
import pytest
import torch
from bigmodel_nets import IDS, Net, cut, empty
from torch import nn

import paceline
from paceline import (
    CheckpointError,
    DamagedCheckpointError,
    ResumeError,
)


def test_offload_folder_is_never_taken_for_another_models(tmp_path):
    first = paceline.disk_offload(Net(), tmp_path)
    second = Net()
    want = second(IDS)
    torch.testing.assert_close(paceline.disk_offload(second, tmp_path)(IDS), want)
    with pytest.raises(DamagedCheckpointError, match="folder of its own"):
        first(IDS)


def test_offload_folder_of_a_model_with_other_shapes_is_refused(tmp_path):
    paceline.disk_offload(Net(), tmp_path)
    with pytest.raises(ResumeError, match=r"embed\.weight has the shape \(7, 8\)"):
        paceline.disk_offload(empty(width=4), tmp_path)


def test_cut_file_in_an_offload_folder_is_refused(tmp_path):
    paceline.disk_offload(Net(), tmp_path)
    cut(tmp_path / "scale.dat", 1)
    with pytest.raises(DamagedCheckpointError, match=r"scale\.dat has 1 bytes"):
        paceline.disk_offload(empty(), tmp_path)


@pytest.mark.parametrize(("writer", "reader"), [(paceline, accelerate), (accelerate, paceline)])
def test_either_library_reads_the_others_offload_folder(tmp_path, writer, reader):
    state = {"a.w": torch.randn(2, 3), "a.half": torch.randn(3).bfloat16(), "count": torch.tensor(5)}
    writer.utils.offload_state_dict(tmp_path, state)
    loader = reader.utils.OffloadedWeightsLoader({"b": torch.ones(1)}, tmp_path)
    torch.testing.assert_close(dict(loader), state | {"b": torch.ones(1)}, rtol=0, atol=0)
    assert torch.equal(reader.utils.PrefixedDataset(loader, "a.")["w"], state["a.w"])


def test_offload_index_stays_inside_its_folder(tmp_path):
    with pytest.raises(CheckpointError, match="outside its folder"):
        paceline.offload_weight(torch.ones(1), "../w", tmp_path / "offload")
    index = paceline.offload_weight(torch.ones(1, 1), "weight", tmp_path, {})
    with pytest.raises(CheckpointError, match="outside its folder"):
        paceline.OffloadedWeightsLoader(None, tmp_path / "offload", {"../weight": index["weight"]})["../weight"]


def test_offloaded_weights_are_loaded_into_a_model(tmp_path):
    index = paceline.offload_weight(torch.ones(1, 1), "weight", tmp_path, {})
    model = nn.Linear(1, 1, device="meta")
    paceline.load_offloaded_weights(model, index, tmp_path)
    assert model.weight.tolist() == [[1]]
