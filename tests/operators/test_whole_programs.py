import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from driver import PROGRAMS, place_of, rankwise

TRAIN = Path(__file__).with_name("train.py")
PIPELINE = TRAIN.with_name("pipeline.py")
slow = pytest.mark.slow


def planted_line(script):
    number = 1 + next(i for i, line in enumerate(script.read_text().splitlines()) if "The planted line" in line)
    return f"{script.name}:{number}"


def run(command, *words, fault=""):
    return rankwise(command, *words, env=os.environ | {"FAULT": fault})


def details_of(finding):
    return {detail["label"]: detail["text"] for detail in finding["details"]}


@pytest.mark.parametrize("options", [[], pytest.param(["--bfloat16"], marks=slow)])
def test_a_sound_device_passes_and_the_program_computes_the_same_bits(options):
    outcome = run("ops", "--strict", TRAIN, *options)
    assert (outcome.verdict, outcome.status) == ("ok", 0), outcome.text
    assert outcome.report["compared"] > 200
    plain = subprocess.run([sys.executable, TRAIN, *options], capture_output=True, text=True, check=True)
    assert plain.stdout.strip() in outcome.text


@slow
def test_a_script_for_cuda_is_judged_on_the_device_that_is_named():
    script = PROGRAMS / "ordinary" / "written_for_cuda.py"
    assert run("ops", "-n", 2, script).verdict == "failed"
    outcome = run("ops", "-n", 2, "--device", "cpu", "--steps", 2, script)
    assert outcome.verdict == "ok" and "the program ran on cpu" in outcome.text, outcome.text
    assert outcome.report["compared"] > 100


def test_a_fault_in_backward_has_its_module_its_condition_and_a_small_reproducer():
    outcome = run("ops", "--out", "out", TRAIN, "--bfloat16", fault="last_term")
    assert place_of(outcome.first) == (0, "backward", "last", "operator", []), outcome.text
    assert outcome.first["operator"] == "aten::mm"
    assert "bfloat16 [10, 8], strides [1, 10]" in details_of(outcome.first)["call"]
    assert "contiguous" in details_of(outcome.first)["only"]
    assert re.match(r"registered through the library at faulty_device.py:\d+,", details_of(outcome.first)["kernel"])
    script = Path("out/reproducer/reproduce.py").read_text()
    assert len([line for line in script.splitlines() if line]) <= 25 and "rankwise" not in script
    assert max(int(size) for shape in re.findall(r"as_strided\(\((.*?)\)", script) for size in shape.split(",")) <= 3


@slow
@pytest.mark.parametrize(
    ("fault", "options", "operator", "phase", "name"),
    [
        ("short_operands", [], "addmm", "forward", "first"),
        ("tanh_gelu", [], "gelu", "forward", "gelu"),
        ("update", [], "addcdiv_", "update", None),
        ("norm_without_grad", ["--exact"], "native_layer_norm", "forward", "norm"),
    ],
)
def test_a_fault_has_its_phase_and_module(fault, options, operator, phase, name):
    outcome = run("ops", TRAIN, *options, fault=fault)
    assert place_of(outcome.first) == (0, phase, name, "operator", []), outcome.text
    assert [finding["operator"] for finding in outcome.report["findings"]] == [f"aten::{operator}"]
    assert ("under no_grad" in outcome.text) == (fault == "norm_without_grad")


@slow
def test_tf32_that_the_program_allows_is_no_fault():
    outcome = run("ops", TRAIN, "--tf32", fault="short_operands")
    assert outcome.verdict == "ok" and "allows TF32" in outcome.text, outcome.text


@slow
def test_a_kernel_that_is_right_but_unrepeatable_is_a_warning():
    outcome = run("ops", "--strict", TRAIN, fault="unordered")
    assert (outcome.verdict, outcome.status) == ("ok", 1), outcome.text
    assert [(each["operator"], each["cause"]) for each in outcome.report["warnings"]] == [
        ("aten::mm", "nondeterminism")
    ]


def test_only_the_rank_with_the_faulty_kernel_is_named_and_steps_end_the_job():
    outcome = run("ops", "-n", 2, "--steps", 2, "--watch", TRAIN, "--steps", 10**6, fault="second_rank")
    assert place_of(outcome.first) == (0, "backward", "relu", "operator", [1]), outcome.text
    assert "then" not in details_of(outcome.first)


@slow
def test_equal_calls_are_sampled_unless_every_call_is_asked_for():
    rows = [
        next(
            row
            for row in run("ops", *options, TRAIN, "--steps", 200).report["operators"]
            if row["name"] == "aten::gelu"
        )
        for options in ([], ["--every-call"])
    ]
    assert [(row["calls"], row["judged"]) for row in rows] == [(200, 65), (200, 200)]


@slow
def test_a_name_stays_text_and_the_folder_can_be_used_again():
    for _ in range(2):
        outcome = run("ops", "--out", "out", TRAIN, "--hostile-name", fault="tanh_gelu")
        assert outcome.first["name"].startswith('"""\n') and "\x1b" not in outcome.text, outcome.text
    done = subprocess.run([sys.executable, "out/reproducer/reproduce.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "right on cpu\n"), done.stderr
    script = Path("out/reproducer/reproduce.py")
    assert run("ops", "--out", "out", script).status == 2
    script.write_text("import my_device\n" + script.read_text())
    assert run("ops", "--out", "out", TRAIN).status == 2 and "my_device" in script.read_text()


def test_a_program_without_operators_is_no_pass():
    Path("empty.py").write_text("print(1)")
    assert (outcome := run("ops", "empty.py")).status == 3, outcome.text


@pytest.mark.parametrize(
    ("line", "needs_launcher"),
    [
        pytest.param("import torch.distributed as dist; dist.init_process_group('gloo')", True, marks=slow),
        ("import os; os.environ['LOCAL_RANK']", True),
        ("import os; os.environ['DATA_FOLDER']", False),
    ],
)
def test_a_program_that_expects_a_launcher_is_told_to_add_ranks(line, needs_launcher):
    Path("alone.py").write_text(line)
    outcome = run("ops", "alone.py")
    assert outcome.verdict == "failed", outcome.text
    assert ("add -n N" in details_of(outcome.first).get("next", "")) == needs_launcher, outcome.text


@slow
def test_a_program_that_fails_is_no_pass():
    outcome = run("ops", "-n", 2, TRAIN, "--asserts")
    assert (outcome.verdict, outcome.first["cause"]) == ("failed", "exception"), outcome.text


@pytest.mark.parametrize(
    ("fault", "side"), [("small_batch", "actual"), pytest.param("large_batch", "reference", marks=slow)]
)
def test_check_names_the_kernel_and_the_run_that_is_further_from_float64(fault, side):
    outcome = run("check", "-n", 2, "--out", "out", TRAIN, fault=fault)
    first = outcome.first
    assert (first["cause"], first["operator"], first["run"], first["name"]) == ("operator", "aten::gelu", side, "gelu")
    assert first["source"].startswith("train.py:") and "nearer the truth" in details_of(first)["float64"]
    assert Path("out/reproducer/reproduce.py").exists()


@slow
def test_check_names_a_kernel_of_the_backward_pass():
    first = run("check", "-n", 2, TRAIN, fault="second_rank").first
    assert (first["cause"], first["operator"], first["ranks"]) == ("operator", "aten::threshold_backward", [1])


@slow
def test_check_does_not_blame_a_kernel_that_both_runs_have_for_another_difference():
    outcome = run("check", "-n", 2, TRAIN, "--bug", fault="tanh_gelu")
    assert outcome.first["name"] == "gate" and outcome.first["cause"] != "operator", outcome.text
    assert [warning["operator"] for warning in outcome.report["warnings"]] == ["aten::gelu"]


@slow
def test_check_does_not_blame_a_kernel_that_runs_after_the_first_wrong_output():
    outcome = run("check", "-n", 2, TRAIN, "--bug", fault="small_relu")
    assert outcome.first["name"] == "gate" and outcome.first["cause"] != "operator", outcome.text
    assert [warning["operator"] for warning in outcome.report["warnings"]] == ["aten::relu"]


def test_check_looks_past_a_pipelines_pass_over_uninitialised_memory():
    outcome = run("check", "-n", 2, PIPELINE, "--bug")
    assert place_of(outcome.first) == (0, "forward", "1", "values", [1]), outcome.text
    assert (outcome.first["operator"], outcome.first["source"]) == ("aten::mul", planted_line(PIPELINE))


@slow
def test_a_pipeline_is_judged_on_its_microbatches_alone():
    outcome = run("ops", "--strict", "-n", 2, PIPELINE)
    assert (outcome.verdict, outcome.status) == ("ok", 0), outcome.text
    (tanh,) = (row for row in outcome.report["operators"] if row["name"] == "aten::tanh")
    stages, steps, microbatches = 2, 3, 2
    assert tanh["calls"] == tanh["judged"] == stages * steps * microbatches


def test_check_goes_past_a_failed_assertion_to_the_line_of_the_bug():
    outcome = run("check", "-n", 2, TRAIN, "--bug", "--asserts")
    first = outcome.first
    assert (outcome.verdict, first["name"], first["operator"]) == ("mismatch", "gate", "aten::mul"), outcome.text
    assert first["source"] == planted_line(TRAIN)
    assert "the gradients are not the expected ones" in str(outcome.report["notes"])


@slow
def test_a_failed_assertion_stays_a_failure_when_the_tensors_agree():
    outcome = run("check", "-n", 2, TRAIN, "--asserts")
    assert outcome.verdict == "failed" and "rounding only" in details_of(outcome.first)["compared"], outcome.text


@slow
def test_an_assertion_that_only_noise_breaks_does_not_stop_the_check():
    outcome = run("check", "-n", 2, TRAIN, "--exact")
    assert outcome.verdict == "rounding", outcome.text


@slow
@pytest.mark.parametrize(
    ("stage", "words"),
    [("dynamo", "Dynamo"), ("aot", "AOTAutograd"), ("backend", "the backend own_backend"), ("inductor", "Inductor")],
)
def test_check_names_the_stage_and_the_region_of_the_compiler(stage, words):
    outcome = run("check", "-n", 2, TRAIN.with_name("compiled.py"), stage)
    details = details_of(outcome.first)
    assert outcome.first["cause"] == "compiler" and details["stage"].startswith(words), outcome.text
    assert details["region"].startswith("spoilt (compiled.py:") and outcome.first["source"].startswith("compiled.py:")
