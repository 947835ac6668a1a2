"""Runs recorded alone, under torchrun and on two hosts, and what `diff` makes of whole and of broken recordings."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from driver import PROGRAMS, RANKWISE, rankwise, run_with_tools, write_script
from scripts import INFER, TRAIN, assert_refused, free_port, snapshot, torchrun

NOISE = ["--noise", "noise-0", "--noise", "noise-1", "--noise", "noise-2"]


def record(out, *words):
    return [RANKWISE, "record", "--out", out, *words]


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    environment = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE")}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "TMPDIR": str(tmp_path_factory.mktemp("tmp"))}

    def run_together(*commands):
        options = {"cwd": folder, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        processes = [subprocess.Popen([*map(str, command)], text=True, **options) for command in commands]
        try:
            for process in processes:
                output, _ = process.communicate(timeout=600)
                assert process.returncode == 0, output
        finally:
            for process in processes:
                process.terminate()

    run_together(record("alone", TRAIN), record("other-noise", "--noise", 0, TRAIN, "--seed", 1))
    run_together(*(record(f"noise-{seed}", "--noise", seed, TRAIN) for seed in range(3)))
    for out, words in {"two": [], "buggy": ["--summed", "body.weight"]}.items():
        run_together(torchrun(free_port(), "--nproc-per-node", 2) + record(out, TRAIN, *words))
    port = free_port()
    run_together(
        *(torchrun(port, "--nnodes", 2, "--node-rank", host) + record(f"host-{host}", TRAIN) for host in (0, 1))
    )
    return folder


@pytest.fixture(autouse=True)
def own_copy(isolated, recordings):
    shutil.copytree(recordings, ".", dirs_exist_ok=True)


def verdict_of(*words):
    outcome = rankwise("diff", *words)
    return outcome.status, outcome.verdict


def assert_inconclusive(outcome, *phrases):
    assert (outcome.status, outcome.verdict) == (3, "inconclusive") and outcome.first is None, outcome.text
    assert all(phrase in outcome.report["reason"] for phrase in phrases), outcome.text


def test_without_noise_runs_a_correct_run_is_only_close():
    assert verdict_of("alone", "two") == (0, "close")


def test_with_noise_runs_a_correct_run_is_within_rounding():
    outcome = rankwise("diff", *NOISE, "alone", "two")
    assert (outcome.status, outcome.verdict) == (0, "rounding"), outcome.text
    assert outcome.report["compared"] > 0 and 1e-8 < outcome.report["sensitivity"] < 1e-4


@pytest.mark.parametrize("noise", [[], NOISE], ids=["tolerance", "noise"])
def test_a_bug_is_a_mismatch_with_its_place_and_cause(noise):
    outcome = rankwise("diff", *noise, "alone", "buggy")
    assert (outcome.status, outcome.verdict) == (1, "mismatch"), outcome.text
    place = [outcome.first[field] for field in ("step", "phase", "name", "cause", "ranks")]
    assert place == [0, "backward", "body.weight", "scale", [0, 1]]


def test_exact_accepts_equal_bits_and_no_rounding():
    assert verdict_of("--exact", "alone", "alone") == (0, "identical")
    assert verdict_of("--exact", "alone", "two") == (1, "mismatch")
    assert verdict_of("--exact", *NOISE, "alone", "two") == (1, "mismatch")


def test_two_hosts_copied_into_one_folder_equal_one_host():
    for host in ("host-0", "host-1"):
        shutil.copytree(host, "gathered", dirs_exist_ok=True)
    assert verdict_of("two", "gathered") == (0, "identical")
    assert verdict_of(*NOISE, "alone", "gathered") == (0, "rounding")


def test_a_missing_ranks_log_is_inconclusive():
    assert_inconclusive(rankwise("diff", "alone", "host-0"), "host-0", "rank 1")
    assert_inconclusive(rankwise("diff", "host-1", "two"), "host-1", "rank 0")


def test_a_recording_with_no_log_is_inconclusive():
    Path("alone/rank-0-of-1.jsonl").unlink()
    assert_inconclusive(rankwise("diff", "alone", "two"))
    assert_inconclusive(rankwise("diff", "alone", "alone"))


def cut_mid_line(log, share):
    lines = Path(log).read_bytes().splitlines(keepends=True)
    whole = int(share * (len(lines) - 1))
    Path(log).write_bytes(b"".join(lines[:whole]) + lines[whole][:5])


@pytest.mark.parametrize("share", [0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95, 1])
@pytest.mark.parametrize("log", ["alone/rank-0-of-1.jsonl", "two/rank-1-of-2.jsonl"])
def test_a_correct_log_cut_off_mid_line_is_inconclusive(log, share):
    cut_mid_line(log, share)
    assert_inconclusive(rankwise("diff", *NOISE, "alone", "two"), "cut off")


def test_a_bug_before_the_cut_is_still_found():
    cut_mid_line("buggy/rank-1-of-2.jsonl", 0.8)
    outcome = rankwise("diff", "alone", "buggy")
    assert (outcome.status, outcome.first["name"], outcome.first["step"]) == (1, "body.weight", 0), outcome.text


@pytest.mark.parametrize("damage", ["{not json", "[]", '{"event": "tensor"}'])
def test_a_damaged_line_is_named(damage):
    log = Path("two/rank-1-of-2.jsonl")
    lines = log.read_text().splitlines(keepends=True)
    lines[4] = damage + "\n"
    log.write_text("".join(lines))
    assert_refused(rankwise("diff", "alone", "two"), str(log), "line 5")


@pytest.mark.parametrize(
    "damage", [lambda file: os.truncate(file, file.stat().st_size - 1), Path.unlink], ids=["truncated", "lost"]
)
def test_a_damaged_tensor_file_is_named(damage):
    for file in list(Path("two/tensors").iterdir()):
        damage(file)
    assert_refused(rankwise("diff", "alone", "two"), "two/tensors/", ".safetensors")


def test_a_later_trace_version_asks_for_an_upgrade():
    manifest = Path("two/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    assert_refused(rankwise("diff", "alone", "two"), "version 99", "upgrade")


@pytest.mark.parametrize("folder", ["absent", "two/tensors"])
def test_a_folder_that_is_no_trace_is_refused(folder):
    assert_refused(rankwise("diff", "alone", folder), f"{folder} is not a recorded run")
    assert_refused(rankwise("diff", "--noise", folder, "alone", "two"), f"{folder} is not a recorded run")


def test_noise_runs_must_be_noise_runs_of_the_expected_run():
    assert_refused(rankwise("diff", "--noise", "other-noise", "alone", "buggy"), "other-noise is no noise run of alone")
    assert_refused(rankwise("diff", "--noise", "noise-0", "two", "buggy"), "noise-0 is no noise run of two")
    assert_refused(rankwise("diff", "--noise", "buggy", "alone", "buggy"), "buggy is no noise run")
    assert_refused(rankwise("diff", "alone", "noise-0"), "noise-0 is a noise run")


@pytest.mark.parametrize("words", [["alone"], ["two"], ["alone", "--steps", 5], ["noise-0", "--noise", 1]], ids=str)
def test_recording_twice_into_one_folder_is_refused(words):
    before = snapshot(words[0])
    assert_refused(rankwise("record", "--out", *words, TRAIN), "already holds a recording")
    assert snapshot(words[0]) == before


def test_record_keeps_the_programs_output_out_of_the_json():
    outcome = rankwise("record", "--out", "new", write_script("print('hello')\n", INFER.format(width=4)))
    assert (outcome.status, outcome.verdict, outcome.text) == (0, "ok", "hello\n")


def test_record_reports_a_program_that_fails_or_records_nothing():
    outcome = rankwise("record", "--out", "failing", write_script("raise SystemExit(7)\n"))
    assert (outcome.status, outcome.verdict, outcome.first["ranks"]) == (1, "failed", [0]), outcome.text
    assert_inconclusive(rankwise("record", "--out", "idle", write_script("pass\n")), "nothing was recorded")


@pytest.mark.slow
def test_diff_does_not_take_a_compilers_error_for_noise():
    program = [PROGRAMS / "own" / "faulty_compiler.py", "--bug", "always"]
    noisy = [(f"compiled-noise-{seed}", ["--noise", seed]) for seed in range(3)]
    for out, options in [("compiled", []), ("compiled-again", []), *noisy]:
        done = run_with_tools(*torchrun(free_port()), *record(out, *options, *program))
        assert done.returncode == 0, done.stderr
    outcome = rankwise("diff", *(f"--noise={out}" for out, _ in noisy), "compiled", "compiled-again")
    assert (outcome.verdict, outcome.first["cause"], outcome.first["run"]) == ("mismatch", "compiler", "reference")
