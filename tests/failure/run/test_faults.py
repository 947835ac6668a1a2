"""`rankwise run` names the culprit and the cause in PyTorch jobs that fail."""

import re

import pytest
from driver import PROGRAMS, load_cases, rankwise

FAULTS = PROGRAMS / "faults"
# The cases of `make test`: one for each source of evidence, on the fewest ranks that leave a majority if one is needed.
QUICK = dict.fromkeys(["async_correct", "slow_teardown", "segfault", "early_exit", "read_before_wait"], 2)
QUICK |= {"wrong_dtype": 3}
PLACES = dict.fromkeys(["exception", "slow_teardown", "exit_code", "early_exit", "hang"], "in load_batch")
PLACES |= {"segfault": "in crash", "wrong_dtype": "in sum_metrics", "read_before_wait": "in sum_metrics_async"}


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


def smaller(case):
    ranks = QUICK[case["id"]]
    culprits = [min(rank, ranks - 1) for rank in case["culprits"]]
    moved = ["--rank", culprits[0]] if culprits else []
    return case | {"ranks": ranks, "culprits": culprits, "args": [*case["args"], *moved]}


def assert_blames(outcome, cause, culprits, says):
    assert (outcome.status, outcome.verdict) == (1, "failed"), outcome.text
    assert (outcome.first["cause"], outcome.first["ranks"]) == (cause, culprits), outcome.text
    finding = "\n".join([outcome.first["summary"], *(detail["text"] for detail in outcome.first["details"])])
    assert re.search(says, finding, re.DOTALL), outcome.text


@pytest.mark.parametrize(
    "case",
    [pytest.param(smaller(case), id=case["id"]) for case in load_cases("faults") if case["id"] in QUICK]
    + [slow(case, id=f"{case['id']}-4") for case in load_cases("faults")],
)
def test_each_fault_is_pinned_on_its_rank_and_a_correct_job_passes(case):
    outcome = rankwise("run", "--watch", "--hang-timeout", 8, "-n", case["ranks"], FAULTS / "faulty.py", *case["args"])
    if case["expect"] == "ok":
        assert (outcome.status, outcome.verdict, outcome.first) == (0, "ok", None), outcome.text
        assert outcome.report["compared"] > 0
    else:
        assert_blames(outcome, case["cause"], case["culprits"], PLACES.get(case["id"], ""))


@pytest.mark.parametrize(
    ("way", "cause", "says"),
    [
        pytest.param("busy_loop", "hang", r"stuck at \S+ in spin", id="busy_loop"),
        pytest.param("rpc_exception", "exception", r"^ValueError: bad record\n\S+ in load", id="rpc_exception"),
        slow("rpc_crash", "signal", r"SIGABRT\n\S+ in crash", id="rpc_crash"),
        slow("rpc_hang", "hang", r"stuck at \S+ in sleep", id="rpc_hang"),
        slow("before_init", "hang", r"stuck at \S+ in sleep", id="before_init"),
        slow("barrier_in_finally", "exception", r"^ValueError: bad record.* in load", id="barrier_in_finally"),
        slow("dead_thread", "exception", r"^ValueError: bad record.* in load.*stuck at", id="dead_thread"),
        slow("wrapped_lost_peer", "exit", r"status 0.* in wrapped_lost_peer", id="wrapped_lost_peer"),
    ],
)
def test_a_failure_that_output_and_status_hide_is_found_without_watch(way, cause, says):
    outcome = rankwise("run", "--hang-timeout", 3, "-n", 3 if way == "rpc_hang" else 2, FAULTS / "awkward.py", way)
    assert_blames(outcome, cause, [1], says)
    assert len(outcome.report["findings"]) == 1, outcome.text


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_the_ranks_that_a_program_spawns_are_told_apart(method):
    outcome = rankwise("run", "-n", 1, FAULTS / "spawner.py", method)
    assert_blames(outcome, "exception", [1], r"^ValueError: bad record\n\S+ in train")
