"""A loop that would repeat epochs after a resume is told."""

import warnings

import pytest
from loops import Job

from paceline import ResumeWarning


def resumed_in_second_epoch(folder):
    job = Job(project_dir=folder)
    for _ in range(2):
        for batch in job.train:
            job.step(*batch)
            if job.accelerator.updates == 12:
                job.accelerator.save_state(folder / "saved")
    job = Job(project_dir=folder)
    job.accelerator.resume()
    return job


@pytest.mark.parametrize("reads_updates", [False, True])
def test_loop_over_a_range_is_warned_whatever_it_reads(tmp_path, reads_updates):
    job = resumed_in_second_epoch(tmp_path)
    with pytest.warns(ResumeWarning, match="repeats the epochs"):
        for batch in job.train:
            job.step(*batch)
            assert not reads_updates or job.accelerator.updates > 12


def test_filter_that_the_warning_names_silences_it(tmp_path):
    job = resumed_in_second_epoch(tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The run resumed after its first epoch")
        for batch in job.train:
            job.step(*batch)
    assert job.accelerator.updates == 20
