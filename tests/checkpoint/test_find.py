"""How the ranks share the work of verifying a checkpoint."""

import collections

import ranks
from hypothesis import given, strategies as st
from loops import Job

from paceline.checkpoint.find import share_of
from paceline.storage.local import LocalStored
from paceline.storage.manifest import Entry


@given(st.lists(st.integers(0, 99), max_size=9), st.integers(0, 6), st.sets(st.integers(0, 7), min_size=1))
def test_each_file_has_one_checker_and_a_shard_has_its_reader(sizes, shards, readers):
    files = {f"file_{number}": Entry(size, "") for number, size in enumerate(sizes)}
    files |= {f"shards_{rank}.safetensors": Entry(1, "") for rank in range(shards)}
    shares = {rank: share_of(files, sorted(readers), rank, {"shards": []}) for rank in readers}
    assert sorted(name for share in shares.values() for name in share) == sorted(files)
    assert all(f"shards_{rank}.safetensors" in shares[rank] for rank in readers if rank < shards)


def test_resume_checksums_each_file_once_in_all(tmp_path):
    def work():
        job = Job(project_dir=tmp_path)
        job.accelerator.save_state(tmp_path / "saved")
        checked = []
        faults = LocalStored.faults
        LocalStored.faults = lambda self, files, keeps: checked.extend(files) or faults(self, files, keeps)
        job.accelerator.resume()
        return checked

    by_rank = ranks.run(3, work)
    counts = collections.Counter(name for checked in by_rank for name in checked)
    assert counts == {path.name: 1 for path in (tmp_path / "saved").glob("*.safetensors")}
    assert all(by_rank)
