"""Bad usage, which is refused before any program starts."""

from pathlib import Path

import pytest
from driver import rankwise, run_with_tools
from scripts import TRAIN, assert_refused, snapshot, temporary_files


@pytest.mark.parametrize(
    ("words", "phrases"),
    [
        pytest.param(["-n", 2, "absent.py"], ["absent.py", "No such file"], id="missing script"),
        pytest.param(["-n", 2, "no-such-program"], ["no-such-program", "PATH"], id="missing executable"),
        pytest.param(["-n", 2, "--reference", "absent.py", TRAIN], ["absent.py"], id="missing reference"),
        pytest.param(["-n", 2], ["no program"], id="no program"),
        pytest.param(["-n", 2, "-m"], ["-m needs"], id="no module"),
        pytest.param(["-n", 0, TRAIN], ["--nproc-per-node", "0"], id="no ranks"),
        pytest.param(["-n", "two", TRAIN], ["--nproc-per-node", "two"], id="ranks in words"),
        pytest.param(["-n", 2, "--steps", 0, TRAIN], ["--steps"], id="no steps"),
        pytest.param(["-n", 2, "--steps", "most", TRAIN], ["--steps", "'all'", "most"], id="steps in words"),
        pytest.param(["-n", 2, "--resume-ranks", 1, TRAIN], ["--resume-ranks", "--resume"], id="ranks to no resume"),
        pytest.param(["--resume", "--resume-ranks", 2, TRAIN], ["--resume-ranks", "-n"], id="resume with no ranks"),
        pytest.param(["--resume", "--resume-args", "'open", TRAIN], ["--resume-args", "quotes"], id="open quote"),
        pytest.param(["--resume", "--reference", TRAIN, TRAIN], ["--resume", "--reference"], id="two references"),
        pytest.param(["-n", 2, "--hang-timeout", -1, TRAIN], ["--hang-timeout"], id="negative timeout"),
        pytest.param(["-n", 2, "--frobnicate", TRAIN], ["--frobnicate", "check --help"], id="unknown option"),
        pytest.param(["-n", 2, "--html", "absent/page.html", TRAIN], ["absent/page.html"], id="unwritable page"),
        pytest.param(["-n", 2, "--out", "/proc/evidence", TRAIN], ["/proc/evidence"], id="unwritable folder"),
        pytest.param(["-n", 2, "--exclude", "\udcff", TRAIN], ["--exclude", "UTF-8"], id="pattern in Latin-1"),
    ],
)
def test_bad_usage_is_named_and_leaves_nothing(words, phrases):
    assert_refused(rankwise("check", *words), *phrases)
    assert snapshot(".") == {} and temporary_files() == []


@pytest.mark.parametrize("command", ["check", "record"])
@pytest.mark.parametrize("out", ["notes.txt", "notes.txt/evidence"])
def test_a_file_is_no_output_folder(command, out):
    Path("notes.txt").write_text("mine")
    assert_refused(rankwise(command, "--out", out, TRAIN), "cannot create", out)
    assert Path("notes.txt").read_text() == "mine"


@pytest.mark.parametrize("command", ["check", "record"])
@pytest.mark.parametrize("name", ["thesis.tex", "reference/thesis.tex", "manifest.json"])
def test_a_folder_with_other_files_is_refused_and_left_intact(command, name):
    file = Path("evidence", name)
    file.parent.mkdir(parents=True)
    file.write_text('{"mine": true}')
    before = snapshot(".")
    assert_refused(rankwise(command, "--out", "evidence", TRAIN), "evidence", Path(name).parts[0])
    assert snapshot(".") == before


def test_a_forgotten_report_name_does_not_overwrite_the_script():
    Path("train.py").write_text("print('mine')\n")
    assert_refused(rankwise("check", "-n", 2, "--html", "train.py", "config.yaml"), "train.py", "script")
    assert Path("train.py").read_text() == "print('mine')\n"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("check", " PROGRAM [ARGS...]"),
        ("run", " PROGRAM [ARGS...]"),
        ("record", " --out DIR PROGRAM [ARGS...]"),
        ("diff", " EXPECTED ACTUAL"),
        ("triage", " [PATH...]"),
        ("links", ""),
    ],
)
def test_help_has_one_usage_line(command, words):
    lines = run_with_tools("rankwise", command, "--help").stdout.splitlines()
    assert [line for line in lines if "[OPTIONS]" in line] == [f"Usage: rankwise {command} [OPTIONS]{words}"]
