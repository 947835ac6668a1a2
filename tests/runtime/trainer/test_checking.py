"""`rankwise check` on C++ programs."""

from pathlib import Path

import pytest
from driver import rankwise

BUILD = Path(__file__).parents[3] / "build"
PLANTED = BUILD / "tests/planted_trainer"


@pytest.mark.parametrize(
    ("layout", "left_out"),
    [
        ("", 0),
        ("--fsdp 4", 0),
        ("--tp 4 --microbatches 2", 0),
        ("--fsdp 2 --tp 2 --sp --dtype bfloat16 --microbatches 4", 0),
        # The tied table is called on two ranks, once for each step and microbatch.
        ("--pp 4 --schedule zero-bubble --microbatches 4", 3 * 4),
        ("--pp 2 --dp 2 --schedule interleaved --microbatches 4", 3 * 2),
        ("--pp 2 --tp 2 --sp --microbatches 3", 3 * 3),
    ],
)
def test_the_example_is_identical_on_four_ranks(layout, left_out):
    outcome = rankwise("check", "--exact", "-n", 4, BUILD / "examples/gpt2", "--tiny", *layout.split())
    assert (outcome.status, outcome.verdict) == (0, "identical"), outcome.text
    assert outcome.report["compared"] > 300 and outcome.report["not_compared"] == left_out, outcome.text
    assert ("every degree" in outcome.text) == bool(layout)


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [("none", "identical"), ("clipped", "identical"), ("none pipeline", "identical"), ("rounding", "rounding")],
)
def test_a_correct_program_passes(fault, verdict):
    outcome = rankwise("check", "-n", 2, PLANTED, *fault.split())
    assert (outcome.status, outcome.verdict) == (0, verdict), outcome.text


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("slope", {"phase": "forward", "name": "hidden", "ranks": [1]}),
        ("scale", {"phase": "loss", "cause": "scale", "ranks": [0, 1]}),
        ("clipped_scale", {"phase": "loss", "cause": "scale", "ranks": [0, 1]}),
        ("one_loss", {"phase": "loss", "ranks": [1]}),
        ("same_data", {"phase": "input"}),
        ("throws", {"cause": "exception", "ranks": [1], "summary": "c10::Error: a planted failure"}),
        ("slope pipeline", {"phase": "forward", "name": "last", "ranks": [1]}),
        ("scale pipeline", {"phase": "loss", "cause": "scale"}),
        ("throws pipeline", {"cause": "exception", "ranks": [1], "summary": "c10::Error: a planted failure"}),
    ],
)
def test_a_planted_fault_is_found(fault, expected):
    outcome = rankwise("check", "-n", 2, PLANTED, *fault.split())
    assert outcome.status == 1, outcome.text
    assert {field: outcome.first[field] for field in expected} == expected, outcome.text
