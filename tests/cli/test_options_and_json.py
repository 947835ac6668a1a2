"""The options that shape a recording, and the fields that scripts read from the report."""

import json
from pathlib import Path

import pytest
from driver import rankwise, write_script
from scripts import TRAIN, assert_passed, logs_of

REPORT_TYPES = {
    "schema": int,
    "verdict": str,
    "reason": str | None,
    "compared": int,
    "not_compared": int,
    "sensitivity": float | None,
    "first": dict | None,
    "findings": list,
}
# On several ranks, the layer computes something else from its fourth call on.
LATE_BUG = """
import os
import torch

torch.manual_seed(0)
model = torch.nn.Linear(8, 8)
for call in range(9):
    if call == 3 and os.environ["WORLD_SIZE"] != "1":
        model.forward = lambda x: 3 * torch.nn.Linear.forward(model, x)
    model(torch.randn(4, 8))
"""


def assert_follows_schema(report):
    for field, kinds in REPORT_TYPES.items():
        assert isinstance(report[field], kinds), field
    assert report["schema"] == 1
    assert report["first"] == next(iter(report["findings"]), None)
    assert (report["reason"] is not None) == (report["verdict"] in ("inconclusive", "consistent"))
    for finding in report["findings"]:
        assert finding.keys() >= {"run", "cause", "ranks", "step", "phase", "name", "summary"}


def recorded_events(run):
    return [json.loads(line) for log in Path(run).glob("rank-*.jsonl") for line in log.read_text().splitlines()]


def test_steps_sets_how_far_training_goes():
    outcome = rankwise("check", "-n", 2, "--steps", 5, "--out", "evidence", TRAIN, "--dropout", 0.5)
    assert_passed(outcome)
    assert_follows_schema(outcome.report)
    assert 1e-8 < outcome.report["sensitivity"] < 1e-4
    assert any("dropout" in note for note in outcome.report["neutralised"])
    assert sum(event["event"] == "step" for event in recorded_events("evidence/reference")) == 5
    for log in logs_of("evidence/reference") + logs_of("evidence/actual"):
        assert "finished step 3" in log and "finished step 5" not in log


def test_a_late_bug_is_seen_only_with_enough_steps():
    script = write_script(LATE_BUG)
    assert_passed(rankwise("check", "-n", 2, script))
    outcome = rankwise("check", "-n", 2, "--steps", 4, script)
    assert (outcome.status, outcome.first["step"], outcome.first["phase"]) == (1, 3, "forward"), outcome.text


def test_kept_dropout_is_replayed_in_the_reference():
    outcome = rankwise("check", "-n", 2, "--keep-dropout", TRAIN, "--dropout", 0.5)
    assert_passed(outcome)
    assert "the reference took the ranks' random draws" in outcome.report["neutralised"]
    assert not any("dropout" in note for note in outcome.report["neutralised"])


def test_a_check_with_no_reference_fails_only_when_strict():
    outcome = rankwise("check", "-n", 2, "--strict", TRAIN.parents[1] / "ordinary/without_reference.py", "ddp")
    assert (outcome.status, outcome.verdict, outcome.report["basis"]) == (1, "consistent", "rules"), outcome.text
    assert outcome.report["unchecked"][0]["name"] == "the forward pass and the loss"
    assert_follows_schema(outcome.report)


def test_a_bug_in_an_included_place_is_found():
    outcome = rankwise("check", "-n", 2, "--include", "body*", "--out", "evidence", TRAIN, "--summed", "body.weight")
    assert (outcome.status, outcome.verdict) == (1, "mismatch"), outcome.text
    assert_follows_schema(outcome.report)
    place = [outcome.first[field] for field in ("run", "step", "phase", "name", "cause", "ranks")]
    assert place == ["actual", 0, "backward", "body.weight", "scale", [0, 1]]
    assert "2.000 times" in outcome.first["summary"]
    tensors = [event for event in recorded_events("evidence/actual") if event["event"] == "tensor"]
    assert tensors and not [event for event in tensors if event.get("hash") and "head" in event["key"]]


def test_a_bug_in_an_excluded_place_is_not_seen():
    # One step, because in the next the wrong weight would reach the model's output.
    assert_passed(rankwise("check", "-n", 2, "--steps", 1, "--exclude", "head*", TRAIN, "--summed", "head.weight"))


@pytest.mark.parametrize("narrowing", [["--exclude", "*"], ["--include", "typo*"]], ids=["exclude", "include"])
def test_leaving_out_everything_is_never_a_pass(narrowing):
    outcome = rankwise("check", "-n", 2, "--steps", 1, *narrowing, TRAIN, "--summed", "head.weight")
    assert (outcome.status, outcome.verdict) == (3, "inconclusive"), outcome.text
    assert narrowing[0] in outcome.report["reason"]


@pytest.mark.parametrize(("source", "verdict"), [("pass\n", "inconclusive"), ("1 / 0\n", "failed")])
def test_a_report_with_no_comparison_has_every_field(source, verdict):
    outcome = rankwise("check", "-n", 2, write_script(source))
    assert (outcome.verdict, outcome.report["compared"], outcome.report["sensitivity"]) == (verdict, 0, None)
    assert_follows_schema(outcome.report)
