"""A kept value is what it was, or is known not to be. The oracle is a deep copy."""

import copy

import pytest
import torch

from paceline.checkpoint.failure import keeper
from paceline.checkpoint.failure.keeper import Keeper
from paceline.checkpoint.failure.roll_call import Presence, decide
from paceline.core import differences


def state():
    weight = torch.randn(300, 200).t()
    sparse = torch.eye(3).to_sparse()
    return {"weight": weight, "tied": weight, "step": torch.tensor(1), "seen": [1, {2}], "sparse": sparse}


def is_equal(kept, expected):
    value = kept.value()
    return kept.is_valid and value["tied"] is value["weight"] and not list(differences.between(expected, value))


def test_last_two_small_states_stay_as_they_were():
    live = state()
    marks = Keeper()
    kept, expected = [], []
    for number in range(5):
        kept.append(marks.keep(live, ()))
        expected.append(copy.deepcopy(live))
        live["weight"].data.add_(1)
        live["seen"].append(number)
        live["step"] = torch.zeros(number // 3 + 1)
    assert [is_equal(*pair) for pair in zip(kept, expected, strict=True)] == [False, False, False, True, True]


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight[5, 5].add_(1),
        lambda weight: weight.data.mul_(2),
        lambda weight: weight.data.fill_(torch.nan),
    ],
    ids=["one value", "through data", "NaN"],
)
@pytest.mark.parametrize("is_copied", [False, True])
def test_large_state_that_changes_outside_a_step_is_invalid(monkeypatch, change, is_copied):
    monkeypatch.setattr(keeper, "SMALL_STATE_BYTES", 0)
    live = state()
    marks = Keeper()
    kept = marks.keep(live, ())
    assert kept.value()["weight"] is live["weight"] and is_equal(kept, copy.deepcopy(live))
    change(live["weight"])
    if is_copied:
        marks.copy_before_step(kept, ())
    assert not kept.is_valid


def offers(*serials_by_rank, replicas=lambda rank: [0, 4, 1]):
    present = [(rank, serials) for rank, serials in enumerate(serials_by_rank) if serials]
    return [Presence(rank, 0, replicas(rank), [[serial, 0, 0] for serial in serials], 0) for rank, serials in present]


def test_survivors_that_are_an_update_apart_save_the_later_one():
    decision = decide(offers([6, 7], None, [7, 8], [6, 7]), 4, lambda _: ("", False))
    assert (decision.serial, decision.absent, decision.stand_ins) == (8, [0, 1, 3], [2, 2, 2])


def test_shards_must_all_be_of_one_update():
    in_pairs = offers([6, 7], None, [7, 8], [6, 7], replicas=lambda rank: [rank % 2, 4, 2])
    decision = decide(in_pairs, 4, lambda _: ("", False))
    assert (decision.serial, decision.absent, decision.stand_ins) == (7, [1], [3])


@pytest.mark.parametrize(
    ("objections", "serial"), [({8: False}, 7), ({8: False, 7: False}, 8), ({8: True, 7: True}, 0)]
)
def test_exact_update_goes_before_a_later_one_that_is_not(objections, serial):
    def objection(decision):
        return ("why", objections[decision.serial]) if decision.serial in objections else ("", False)

    assert decide(offers([7, 8], None, [7, 8], [7, 8]), 4, objection).serial == serial


@pytest.mark.parametrize(("survivors", "is_lost"), [([0, 1], True), ([1, 3], False)])
def test_machine_without_a_survivor_is_noticed(survivors, is_lost):
    present = [Presence(rank, rank // 2 * 2, [0, 4, 1], [[7, 0, 0]], 0, machine_size=2) for rank in survivors]
    assert decide(present, 4, lambda _: ("", False)).is_machine_lost == is_lost
