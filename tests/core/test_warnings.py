"""Warnings have categories, and name the line of the user's script."""

import inspect
import warnings

import pytest
from saving import holding
from torch.utils.data import DataLoader

import paceline
from paceline import Accelerator, CheckpointWarning, DataWarning, PacelineWarning


def line():
    return inspect.currentframe().f_back.f_lineno


def test_each_category_is_a_paceline_warning_and_no_other():
    kinds = [getattr(paceline, name) for name in paceline.__all__ if name.endswith("Warning")]
    kinds.remove(PacelineWarning)
    assert len(kinds) == 6
    assert all(kind.__bases__ == (PacelineWarning,) for kind in kinds)


def test_warning_points_at_the_users_line():
    accelerator = Accelerator()
    with pytest.warns(DataWarning, match="in_order") as caught:
        expected = line() + 1
        accelerator.prepare(DataLoader(range(4), in_order=False))
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, expected)]


def test_warning_of_a_background_save_points_at_the_line_that_began_it(tmp_path):
    accelerator, _ = holding(1)
    (tmp_path / "state.safetensors").write_text("mine")
    with pytest.warns(CheckpointWarning, match="state.safetensors") as caught:
        expected = line() + 1
        accelerator.save_state(tmp_path, blocking=False)
        accelerator.wait_for_checkpoint()
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, expected)]


def test_one_category_is_filtered_and_the_others_are_not(tmp_path):
    accelerator, _ = holding(object())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", DataWarning)
        accelerator.prepare(DataLoader(range(4), in_order=False))
        accelerator.save_state(tmp_path)
    assert [warning.category for warning in caught] == [CheckpointWarning]
