import pytest
from driver import arguments_of, assert_as_labelled, load_cases, rankwise


def cases():
    """`make test` has each program's first case with each kind of verdict."""
    # These two import PyTorch anew in every run, so they share the kinds between them.
    seen = {("spawned.py", "mismatch"), ("multiprocess_case.py", "match")}
    for case in [*load_cases("own"), *load_cases("parity")]:
        kind = case.get("script"), case["expect"]
        yield pytest.param(case, id=case["id"], marks=pytest.mark.slow if kind in seen else ())
        seen.add(kind)


@pytest.mark.parametrize("case", list(cases()))
def test_check_gives_the_labelled_answer(case, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(case["folder"]))
    assert_as_labelled(case, rankwise("check", *arguments_of(case)))
