from pathlib import Path

import pytest
from driver import arguments_of, assert_as_labelled, load_cases, rankwise

pytestmark = pytest.mark.accelerator


def named(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["id"])


@named(load_cases(Path(__file__).with_name("programs")))
def test_a_program_for_gpus_gets_the_labelled_answer(case, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(case["folder"]))
    assert_as_labelled(case, rankwise("check", *arguments_of(case)))


@named(load_cases("parity"))
def test_a_program_gets_the_same_answer_as_on_the_cpu(case, for_gpu):
    case = case | {"folder": for_gpu(case["folder"])}
    assert_as_labelled(case, rankwise("check", *arguments_of(case)))
