"""Replacing a file atomically."""

import stat

import pytest

from paceline.core.files import replacing


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    return path


def test_file_changes_only_when_the_block_ends_and_readers_keep_the_old_one(path):
    with path.open() as reader:
        with replacing(path) as draft:
            draft.write_text("new")
            assert path.read_text() == "old"
        assert (path.read_text(), reader.read()) == ("new", "old")
    assert list(path.parent.iterdir()) == [path]


def test_error_leaves_the_old_file_and_no_draft(path):
    with pytest.raises(KeyError), replacing(path) as draft:
        draft.write_text("half")
        raise KeyError
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


def test_durable_file_keeps_its_permissions(path):
    path.chmod(0o640)
    with replacing(path, durable=True) as draft:
        draft.write_text("new")
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_many_writers_do_not_share_a_draft(path):
    with replacing(path, many_writers=True) as first:
        first.write_text("first")
        with replacing(path, many_writers=True) as second:
            second.write_text("second")
        assert path.read_text() == "second"
    assert path.read_text() == "first"
