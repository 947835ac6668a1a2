import re
from pathlib import Path

import pytest
import torch
from driver import PROGRAMS, RANKWISE, TORCHRUN, place_of, rankwise, run_with_tools
from rankwise._record.schedules import rates_of

JOB = Path(__file__).with_name("long_job.py")
SLOW = pytest.mark.slow
KINDS = [
    "fsdp2",
    "half",
    "fsdp1",
    "tensor",
    "manual",
    "hook",
    "zero",
    "scaler",
    "accumulate",
    "unused",
    "closure",
    "join",
    "skip",
    "mask",
    "sparse",
    "compiled",
]


def watch(*words, ranks=2, options=()):
    return rankwise("run", "--watch", "-n", ranks, *options, JOB, *words)


@pytest.mark.parametrize("kind", ["ddp", *(pytest.param(kind, marks=SLOW) for kind in KINDS)])
def test_a_correct_job_breaks_no_rule(kind):
    outcome = watch(kind, "--steps", 40)
    assert (outcome.status, outcome.verdict, outcome.report["warnings"]) == (0, "ok", []), outcome.text
    assert int(re.search(r"(\d+) optimizer steps held against the rules", outcome.text)[1]) >= 20
    assert "not watched" not in outcome.text
    assert ("only one rank has it" in outcome.text) == (kind == "join")


@pytest.mark.parametrize(
    ("kind", "bug", "expected"),
    [
        ("fsdp2", "branch", (5, "backward", "branches.1.bias", "values", [0, 1, 2])),
        pytest.param("manual", "flip", (5, "update", "first.weight", "replicas", [2]), marks=SLOW),
        pytest.param("zero", "flip", (5, "update", "first.weight", "replicas", [2]), marks=SLOW),
        pytest.param("ddp", "moment", (5, "state", "head.bias.exp_avg", "replicas", [2]), marks=SLOW),
        pytest.param("ddp", "rate", (5, "state", "the learning rate", "replicas", [2]), marks=SLOW),
        pytest.param("ddp", "bypass", (0, "backward", "head.bias", "unreduced", [0, 1, 2]), marks=SLOW),
        pytest.param("ddp", "nan", (5, "forward", "branches.0", "non_finite", [2]), marks=SLOW),
        pytest.param("fsdp2", "nan", (5, "forward", "branches.0", "non_finite", [2]), marks=SLOW),
        pytest.param("closure", "loss", (5, "backward", "head.bias", "non_finite", [2]), marks=SLOW),
    ],
)
def test_a_fault_is_placed_and_ends_the_job(kind, bug, expected):
    outcome = watch(kind, "--bug", bug, "--steps", 10**9, ranks=3)
    assert (outcome.status, outcome.verdict) == (1, "mismatch"), outcome.text
    assert place_of(outcome.first) == expected, outcome.text


@SLOW
@pytest.mark.parametrize(
    ("kind", "bug", "cause"),
    [
        ("manual", "unreduced", "unreduced"),
        ("manual", "early_clip", "values"),
        ("fsdp2", "own_norm", "scale"),
        ("ddp", "uncleared", "uncleared"),
        ("ddp", "average", "replicas"),
        ("ddp", "each_clip", "values"),
        ("fsdp2", "each_clip", "values"),
        ("manual", "sweep", "replicas"),
    ],
)
def test_what_may_be_meant_is_a_warning(kind, bug, cause):
    outcome = watch(kind, "--bug", bug)
    assert (outcome.status, [warning["cause"] for warning in outcome.report["warnings"]]) == (0, [cause]), outcome.text


@SLOW
def test_the_stages_of_a_pipeline_break_no_rule():
    outcome = rankwise("run", "--watch", "-n", 2, PROGRAMS / "parity" / "pipeline_gpt.py")
    assert (outcome.verdict, outcome.report["warnings"]) == ("ok", []), outcome.text
    assert "optimizer steps held against the rules" in outcome.text


@SLOW
def test_one_flipped_bit_at_step_3000_is_found_in_bounded_disk(tmp_path):
    outcome = watch(
        "ddp", "--bug", "flip", "--at", 3000, "--steps", 10**9, ranks=3, options=["--out", tmp_path / "out"]
    )
    assert place_of(outcome.first) == (3000, "update", "first.weight", "replicas", [2]), outcome.text
    logs = list((tmp_path / "out").rglob("*.steps"))
    assert len(logs) == 2 * 3 and max(log.stat().st_size for log in logs) < 5e6
    assert place_of(rankwise("triage", tmp_path / "out").first) == place_of(outcome.first)


@SLOW
def test_under_another_launcher_a_fault_outlasts_the_logs(tmp_path):
    record = [RANKWISE, "record", "--watch", "--out", tmp_path / "out", JOB, "ddp", "--bug", "rate", "--steps", 3000]
    done = run_with_tools(*TORCHRUN, "--standalone", "--nproc-per-node", 3, "--no-python", *record)
    assert done.returncode == 0 and "rankwise: fault at step 5" in done.stderr, done.stderr
    assert not list((tmp_path / "out").rglob("*.0.0.steps"))
    assert place_of(rankwise("triage", tmp_path / "out").first) == (5, "state", "the learning rate", "replicas", [2])


def test_a_rate_of_minus_zero_is_logged_as_zero():
    rates = rates_of([{"lr": -0.0}, {"lr": torch.tensor(-0.0)}, {"lr": 0.5}])
    assert repr(rates) == "[0.0, 0.0, 0.5]"


@SLOW
def test_triage_gives_the_size_of_an_error_that_was_saved(tmp_path):
    outcome = watch("fsdp2", "--bug", "branch", "--steps", 10**9, ranks=3, options=["--out", tmp_path / "out"])
    assert outcome.first["error"] > 0, outcome.text
    for log in (tmp_path / "out").rglob("*.steps"):
        log.unlink()
    assert rankwise("triage", tmp_path / "out").first["error"] == outcome.first["error"]


@SLOW
def test_two_long_jobs_give_their_first_differing_step_and_tensor(tmp_path):
    for name, bug in (("a", ""), ("b", ""), ("c", "data")):
        outcome = watch("manual", "--bug", bug, "--at", 700, "--steps", 800, options=["--out", tmp_path / name])
        assert outcome.verdict == "ok", outcome.text
    assert rankwise("diff", tmp_path / "a", tmp_path / "b").verdict == "identical"
    assert place_of(rankwise("diff", tmp_path / "a", tmp_path / "c").first) == (700, "input", "Net", "bits", [1])
