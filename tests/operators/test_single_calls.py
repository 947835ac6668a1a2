"""Many faulty kernels in one job, since each job costs an import of PyTorch."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from driver import rankwise
from safetensors.torch import load_file

HERE = Path(__file__).parent
# For each fault: its operator, its cause, and words of its finding.
WRONG = {
    "last_of_list": ("_foreach_lerp_", "operator", "self_2 of"),
    "fused_decay": ("_fused_adamw_", "operator", "weight_decay=0.01"),
    "written_result": ("tanh", "operator", "aten::tanh.out"),
    "overrun": ("sigmoid_", "operator", "1 other element of its storage changed, the first at +40"),
    "spoils_input": ("cos", "operator", "which it may only read"),
    "skips_last": ("argmax", "operator", "dim=1"),
    "repeated_index": ("topk", "operator", "result[1], indices, of"),
    "integer_scan": ("cumsum", "operator", "int64 [24, 40]"),
    "truncates": ("_to_copy", "operator", "dtype=torch.bfloat16"),
    "lost_collision": ("scatter_add", "operator", "columns 0-4"),
    "inner_sum": ("sum", "operator", "1.001 times"),
    "late": ("sin", "race", "before its result was written"),
    "rare": ("exp", "operator", "0 of 3 with the same inputs"),
    "overflows": ("_softmax", "operator", "only actual is NaN"),
    "reads_ignored_input": ("baddbmm", "operator", "only actual is NaN"),
    "forgets_mask": ("_scaled_dot_product_flash_attention_for_cpu", "operator", "attn_mask: float32"),
    "momentum": ("native_batch_norm", "operator", "running_mean of"),
    "wrong_shape": ("flip", "operator", "has the shape [23, 40], and should have [24, 40]"),
}
RUN_ALL = """
import faulty_device, json, runpy, sys
def passes(script):
    try:
        return bool(runpy.run_path(script, run_name="__main__"))
    except AssertionError:
        return False
print(json.dumps({script: passes(script) for script in sys.argv[1:]}))
"""


def environment_with(faults):
    return os.environ | {"FAULT": " ".join(faults), "PYTHONPATH": str(HERE)}


def test_each_faulty_kernel_is_named_with_a_reproducer_that_fails_only_on_its_device():
    outcome = rankwise("ops", "--out", "out", HERE / "single_calls.py", env=environment_with(WRONG))
    assert (outcome.verdict, outcome.status, outcome.report["warnings"]) == ("mismatch", 1, []), outcome.text
    found = {finding["operator"]: finding for finding in outcome.report["findings"]}
    assert found.keys() == {f"aten::{operator}" for operator, _, _ in WRONG.values()}
    for operator, cause, words in WRONG.values():
        finding = found[f"aten::{operator}"]
        assert finding["cause"] == cause and words in json.dumps(finding), finding
        assert finding["source"].startswith("single_calls.py:")
    assert found["aten::_fused_adamw_"]["phase"] == "update"
    assert "error / limit" in outcome.text and outcome.report["operators"][0]["wrong"] > 0

    scripts = [str(path) for path in Path("out").glob("reproducer*/reproduce.py")]
    assert len(scripts) == len(WRONG)
    assert all("expected" in load_file(Path(script).with_name("inputs.safetensors")) for script in scripts)
    for faults in WRONG, ():
        command = [sys.executable, "-c", RUN_ALL, *scripts]
        done = subprocess.run(command, env=environment_with(faults), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout.splitlines()[-1]) == dict.fromkeys(scripts, not faults)


def test_free_choices_raise_no_alarm_and_what_cannot_be_judged_is_listed():
    faults = "last_of_ties", "other_ties", "first_write_stays"
    outcome = rankwise("ops", "--strict", HERE / "single_calls.py", env=environment_with(faults))
    assert (outcome.verdict, outcome.status) == ("ok", 0), outcome.text
    judged = {row["name"] for row in outcome.report["operators"] if row["judged"]}
    assert judged >= {"aten::argmax", "aten::topk", "aten::scatter", "aten::mm", "aten::linalg_vector_norm"}
    why = {item["name"]: item["why"] for item in outcome.report["unchecked"]}
    assert why["aten::randn"] == "it is random"
    assert "no float64 kernel" in why["aten::_grouped_mm"]
    assert "dense" in why["aten::_to_sparse"]


def test_the_calls_of_a_diverged_program_raise_no_alarm():
    outcome = rankwise("ops", "--strict", HERE / "diverged.py")
    assert (outcome.verdict, outcome.status) == ("ok", 0), outcome.text
    why = {item["name"]: item["why"] for item in outcome.report["unchecked"]}
    assert "too large" in why["aten::_scaled_dot_product_flash_attention_for_cpu"]
    assert "too large" in why["aten::_fused_adamw_"]


@pytest.mark.slow
def test_long_sums_raise_no_alarm():
    outcome = rankwise("ops", HERE / "long_sums.py")
    assert (outcome.verdict, outcome.status) == ("ok", 0) and outcome.report["compared"] > 1000, outcome.text
