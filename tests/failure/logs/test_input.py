"""What `rankwise triage` reads: files, folders, pipes and encodings, and that a log's text stays text."""

import bz2
import gzip
import json
import lzma
import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from xml.sax.saxutils import escape

import pytest
from driver import RANKWISE, rankwise

LOG = """step 1 loss 0.5
[rank2]: Traceback (most recent call last):
[rank2]:   File "/job/train.py", line 73, in step
[rank2]:     return LABELS[name]
[rank2]: KeyError: 'héron'
[rank0]: Traceback (most recent call last):
[rank0]:   File "/job/train.py", line 80, in step
[rank0]:     dist.all_reduce(loss)
[rank0]: RuntimeError: [pair.cc:547] Connection closed by peer [127.0.0.1]:4211
"""
BAR = "\r 50%|██▌  | 5/10 [00:01<00:01, 4.0it/s]"
FORMS = {
    "plain": LOG.encode(),
    "crlf": LOG.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": LOG.replace("\n", "\r").encode(),
    "utf-16": LOG.encode("utf-16"),
    "latin-1": LOG.encode("latin-1"),
    "gzip": gzip.compress(LOG.encode()),
    "colours": LOG.replace("[rank", "\x1b[1;31m[rank").replace("Error", "Error\x1b[0m").encode(),
    "bars": LOG.replace("\n", f"{BAR}\n{BAR}").encode(),
    "invalid": LOG.encode().replace(b"\n", b"\xff\n\0\0\xfe"),
    "pasted": LOG.replace(" ", "\xa0").encode(),
    "long line": LOG.replace("0.5\n", "0.5" + "x" * 3_000_000 + "\n").encode(),
    "cut off": LOG.encode()[:-20],
    "junit": f'<testsuite><testcase name="t"><failure>{escape(LOG)}</failure></testcase></testsuite>'.encode(),
}


def assert_names_the_key_error(outcome):
    assert outcome.status == 1, outcome.text
    assert (outcome.first["cause"], outcome.first["ranks"]) == ("exception", [2]), outcome.text
    assert "KeyError: 'héron'" in outcome.text


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_a_log_changes_nothing(form):
    Path("job").write_bytes(FORMS[form])
    assert_names_the_key_error(rankwise("triage", "job"))


@pytest.mark.parametrize("words", [[], ["-"], ["/dev/stdin"]])
def test_standard_input_is_read(words):
    assert_names_the_key_error(rankwise("triage", *words, input=LOG))


def test_a_terminal_is_not_waited_for():
    controller, device = pty.openpty()
    with open(controller), open(device) as terminal:
        outcome = rankwise("triage", stdin=terminal)
    assert outcome.status == 2 and "name a log" in outcome.text


def test_a_folder_is_searched_for_text_and_each_file_read_once():
    Path("logs/host").mkdir(parents=True)
    Path("logs/host/job.log").write_text(LOG)
    alone = rankwise("triage", "logs")
    Path("logs/latest.log").symlink_to("host/job.log")
    Path("logs/loop").symlink_to(".")
    Path("logs/null").symlink_to("/dev/null")
    Path("logs/gone").symlink_to("nowhere")
    Path("logs/empty").touch()
    Path("logs/more.xz").write_bytes(lzma.compress(b"text"))
    shutil.copy("/bin/true", "logs/core")
    os.mkfifo("logs/pipe")
    outcome = rankwise("triage", "logs")
    assert_names_the_key_error(outcome)
    assert outcome.report["findings"] == alone.report["findings"]
    skipped = [re.search(r"logs/[\w.]+", note)[0] for note in outcome.report["notes"] if note.startswith("Skipped")]
    assert skipped == ["logs/gone", "logs/loop", "logs/more.xz"]


def test_an_empty_file_among_others_does_no_harm():
    Path("rank-0.out").touch()
    Path("rank-0.err").write_text(LOG)
    assert_names_the_key_error(rankwise("triage", "rank-0.out", "rank-0.err"))


def test_what_is_not_a_log_is_refused_by_name():
    Path("empty").touch()
    Path("folder").mkdir()
    Path("a").write_bytes(lzma.compress(LOG.encode()))
    Path("b").write_bytes(bz2.compress(LOG.encode()))
    with zipfile.ZipFile("c", "w") as archive:
        archive.writestr("job.log", LOG)
    shutil.make_archive("d", "gztar", "folder")
    causes = {
        "empty": "empty is empty",
        "folder": "folder holds no logs",
        "absent": "cannot read absent: No such file",
        "a": "a is compressed with xz",
        "b": "b is compressed with bzip2",
        "c": "c is a zip archive",
        "d.tar.gz": "d.tar.gz is a tar archive",
        sys.executable: "is an executable",
        "/dev/zero": "is a device",
        "-": "standard input is empty",
    }
    for path, cause in causes.items():
        outcome = rankwise("triage", path, input="")
        assert outcome.status == 2 and cause in outcome.text, outcome.text


def test_evidence_and_logs_are_not_mixed():
    assert rankwise("run", "-n", 1, "--out", "kept", "true").status == 0
    Path("job.log").write_text(LOG)
    assert "triage them apart" in rankwise("triage", "kept", "job.log").text
    assert "not for logs" in rankwise("triage", "--launch", 1, "job.log").text


def test_pytests_own_junit_report_names_the_test():
    Path("tests").mkdir()
    Path("tests/test_a.py").write_text("class TestB:\n  def test_c(self): {}['heron']\n  def test_d(self): pass\n")
    command = [sys.executable, "-m", "pytest", "--color=yes", "--junitxml=report.xml", "--rootdir=.", "tests"]
    subprocess.run(command, capture_output=True, env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    outcome = rankwise("triage", "report.xml")
    assert outcome.status == 1 and "KeyError: 'heron'" in outcome.text, outcome.text
    assert "tests/test_a.py::TestB::test_c" in outcome.text and "test_d" not in outcome.text


def test_a_logs_text_and_name_stay_text():
    controls = "\x1b]0;title\a\x1b[2J\x9b2J\x08\u202e\u2066\u200f\u2028"
    name = f"a'b $(c){controls}\n.log"
    Path(name).write_text(LOG.replace("héron", f"hé{controls}ron"))
    done = subprocess.run([RANKWISE, "triage", "--json", "report.json", name], capture_output=True)
    assert done.returncode == 1
    for text in (done.stdout.decode(), Path("report.json").read_text()):
        assert "KeyError" in text and text.replace("\n", "").isprintable()
    assert json.loads(Path("report.json").read_text())["command"][-1] == name
    refused = subprocess.run([RANKWISE, "triage", name + "x"], capture_output=True)
    assert refused.stderr.decode().replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("test_b[(1, 2) x]", ["pytest", "test_a.py::test_b[(1, 2) x]"]),
        ("test_b[$(c); 'd' `e`]", ["rankwise", "triage", "--json", "-", "report.xml"]),
    ],
)
def test_a_tests_name_is_one_word_of_the_command_shown_or_is_left_out(name, words):
    Path("report.xml").write_text(
        f'<testsuite name="pytest"><testcase classname="test_a" name="{name}"><failure>{LOG}</failure></testcase>'
        "</testsuite>"
    )
    outcome = rankwise("triage", "report.xml")
    (command,) = re.findall(r"again +(.*)", outcome.text)
    assert shlex.split(command) == words
