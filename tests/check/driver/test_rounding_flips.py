"""Rounding can flip a ReLU, or the sign of a step of Adam. Neither is a fault, and a larger difference is."""

import pytest
from driver import PROGRAMS, rankwise

PROGRAM = PROGRAMS / "small" / "on_the_edge.py"


@pytest.mark.parametrize("edge", ["relu", "adam"])
def test_a_flip_that_rounding_explains_is_no_alarm(edge):
    outcome = rankwise("check", "-n", 2, PROGRAM, edge)
    assert (outcome.status, outcome.verdict) == (0, "rounding"), outcome.text


@pytest.mark.parametrize(("edge", "phase"), [("relu", "forward"), ("adam", "update")])
def test_a_larger_difference_at_the_same_place_is_found(edge, phase):
    outcome = rankwise("check", "-n", 2, PROGRAM, edge, "--far")
    assert (outcome.verdict, outcome.first["phase"]) == ("mismatch", phase), outcome.text
