import pytest
from driver import arguments_of, assert_as_labelled, load_cases, rankwise

CASES = [*load_cases("parity"), *load_cases("own")]


@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_check_gives_the_labelled_answer(case, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(case["folder"]))
    assert_as_labelled(case, rankwise("check", *arguments_of(case)))
