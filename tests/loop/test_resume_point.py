"""Where a save resumes: one row for each row of the table in docs/guarantees.md."""

import pytest

from paceline.loop.journal import Stage, Way
from paceline.loop.resume_point import Facts, Resume, resume_point


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        (Facts(in_turn=True), Resume.AT_SAVE),
        (Facts(in_turn=True, has_trained=True, in_pass=True), Resume.IN_PASS),
        (Facts(in_turn=True, has_trained=True, has_broken_off=True), Resume.IN_PASS),
        (Facts(in_turn=True, has_trained=True), Resume.NEXT_EPOCH),
        (Facts(in_turn=True, has_trained=True, is_in_loop=True), Resume.AT_SAVE),
        (Facts(in_turn=True, has_trained=True, keeps_iterator=True), Resume.AT_SAVE),
        (Facts(in_turn=True, has_trained=True, is_in_loop=True, needs_batch=True), Resume.NEXT_EPOCH),
        (Facts(in_turn=False, has_trained=True, passes=1), Resume.NEXT_EPOCH),
        (Facts(in_turn=False, has_trained=True, passes=2), Resume.AT_SAVE),
        (Facts(in_turn=False, has_trained=True, is_in_loop=True), Resume.AT_SAVE),
        (Facts(in_turn=False, has_trained=True, is_in_loop=True, repeats_alike=True), Resume.NEXT_EPOCH),
        (Facts(in_turn=False, has_trained=True, is_in_loop=True, counts_itself=True), Resume.NEXT_EPOCH),
    ],
)
def test_resume_point(facts, expected):
    assert resume_point(facts) is expected


@pytest.mark.parametrize("pattern", [[0], [0, 1], [0, 0, 1], [0, 1, 0, 2], [0, 0, 1, 1, 2]])
def test_many_stages_are_folded_and_come_back_in_order(pattern):
    loaders = pattern * 3000
    way = Way(Stage(loader=9))
    for loader in loaders:
        way.append(Stage(loader=loader))
    assert [stage.loader for stage in way.unfolded()] == [9, *loaders]
    assert len(way.folded) < 12
