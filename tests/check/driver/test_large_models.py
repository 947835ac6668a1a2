import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from driver import RANKWISE, TORCHRUN, place_of, rankwise, run_with_tools

JOB = Path(__file__).with_name("large_job.py")
WEIGHT_BYTES = 2 * 4 * 512 * 2048


def bytes_in(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def record(ranks, out, *words, options=()):
    command = [RANKWISE, "record", "--out", out, *options, JOB, *words]
    done = run_with_tools(*TORCHRUN, "--standalone", "--nproc-per-node", ranks, "--no-python", *command)
    assert done.returncode == 0, done.stderr


def test_one_wrong_element_is_fetched_and_placed():
    outcome = rankwise("check", "-n", 2, "--html", "page.html", JOB, "--layout", "fsdp", "--bug", "element")
    assert place_of(outcome.first) == (0, "backward", "2.weight", "shard", [1]), outcome.text
    assert "columns 7 (512 of" in outcome.text


@pytest.mark.slow
def test_layouts_share_a_reference_and_give_one_table():
    layouts = ["--layout ddp", "--layout fsdp", "--layout tensor --bug 'scale'"]
    each = [word for layout in layouts for word in ("--each", layout)]
    outcome = rankwise("check", "-n", 2, *each, "--out", "out", "--junit", "junit.xml", JOB)
    assert (outcome.status, outcome.verdict) == (1, "mismatch"), outcome.text
    assert [layout["verdict"] for layout in outcome.report["layouts"]] == ["rounding", "rounding", "mismatch"]
    assert place_of(outcome.first) == (0, "backward", "2.weight", "scale", [0, 1])
    cases = ElementTree.parse("junit.xml").findall(".//testcase")
    assert [case.find("failure") is not None for case in cases] == [False, False, True]
    assert bytes_in("out/actual-2/tensors") < WEIGHT_BYTES / 2


@pytest.mark.slow
def test_a_kept_reference_takes_the_place_of_a_run():
    assert rankwise("check", "-n", 2, "--out", "out", JOB).status == 0
    shutil.move("out", "kept")
    before = bytes_in("kept")
    assert bytes_in("kept/reference") < WEIGHT_BYTES / 2
    Path("job.py").write_text("import os\nassert os.environ['WORLD_SIZE'] == '2'\n" + JOB.read_text())
    words = ["-n", 2, "--reference-trace", "kept", "job.py", "--layout", "fsdp"]
    outcome = rankwise("check", *words)
    assert (outcome.verdict, outcome.report["basis"]) == ("rounding", "reference"), outcome.text
    outcome = rankwise("check", *words, "--bug", "scale")
    assert place_of(outcome.first) == (0, "backward", "2.weight", "scale", [0, 1]), outcome.text
    assert bytes_in("kept") == before


@pytest.mark.slow
def test_diff_says_how_to_fetch_what_the_sketches_lack():
    bug = ["--layout", "fsdp", "--bug", "element"]
    record(1, "one")
    record(2, "two", *bug)
    assert json.loads(Path("one/manifest.json").read_text())["version"] == 2
    outcome = rankwise("diff", "one", "two")
    assert place_of(outcome.first) == (0, "backward", "2.weight", "shard", [1]), outcome.text
    assert "rows 261, as far as sketches show" in outcome.text
    options = [words.split() for words in re.findall(r"(?:--whole \S+\s+)+", outcome.text)]
    record(1, "one-whole", options=options[0])
    record(2, "two-whole", *bug, options=options[-1])
    outcome = rankwise("diff", "one-whole", "two-whole")
    assert "columns 7 (512 of" in outcome.text and "--whole" not in outcome.text, outcome.text


def test_a_reference_that_runs_out_of_memory_gets_advice():
    Path("job.py").write_text("import torch\ntorch.empty(1 << 50)\n")
    outcome = rankwise("check", "-n", 2, "job.py")
    assert (outcome.first["run"], outcome.first["cause"]) == ("reference", "memory"), outcome.text
    assert "--reference-ranks" in outcome.text


@pytest.mark.slow
def test_a_repeat_that_lacks_the_fault_does_not_withdraw_it(tmp_path):
    # The output folder is the only place in which a run can leave word for the next.
    once = f"args.bug = 'element' if not os.path.exists({str(tmp_path / 'out' / 'again')!r}) else ''\n"
    source = JOB.read_text().replace("dist.init_process_group", once + "dist.init_process_group")
    Path("job.py").write_text(source.replace("+= 0.01", "*= 1 + 2**-22"))
    words = ["--reference-ranks", 2, "--reference", f"{JOB} --layout fsdp", "--exact", "--out", tmp_path / "out"]
    outcome = rankwise("check", "-n", 2, *words, "job.py", "--layout", "fsdp")
    assert (outcome.verdict, outcome.first["step"], outcome.first["name"]) == ("mismatch", 0, "2.weight"), outcome.text
