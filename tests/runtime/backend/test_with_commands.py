"""Rankwise's commands on programs that use its backend."""

import pytest
from driver import PROGRAMS, load_cases, rankwise

QUICK = ("segfault", "wrong_dtype")


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case["id"], marks=() if case["id"] in QUICK else pytest.mark.slow)
        for case in load_cases("faults")
        if case.get("cause") != "transport"  # Transport faults exist only on Gloo.
    ],
)
def test_run_blames_the_same_rank_as_on_gloo(case):
    watch = [] if case["id"] in QUICK else ["--watch"]
    program = [PROGRAMS / "faults/faulty.py", *case["args"], "--backend", "rankwise"]
    outcome = rankwise("run", *watch, "--hang-timeout", 8, "-n", case["ranks"], *program)
    if case["expect"] == "ok":
        assert outcome.verdict == "ok", outcome.text
    else:
        assert (outcome.first["cause"], outcome.first["ranks"]) == (case["cause"], case["culprits"]), outcome.text


def test_links_finds_nothing_wrong():
    outcome = rankwise("links", "-n", 2, "--backend", "rankwise")
    assert (outcome.status, outcome.verdict) == (0, "ok"), outcome.text
