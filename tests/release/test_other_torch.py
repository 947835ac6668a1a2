"""What happens once another PyTorch is installed than the one that Rankwise was built for."""

import importlib.metadata
import json
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from cmake_project import write_files
from driver import PROGRAMS, rankwise
from rankwise import _build, _built

TRAIN = PROGRAMS / "small/train.py"
MESSAGE = f"built for PyTorch {_built.TORCH}, but 2.1.0+cpu is installed. Build it again with: "


@pytest.fixture
def other_torch(tmp_path, monkeypatch):
    files = {"version.py": "__version__ = '2.1.0+cpu'", "__init__.py": "from torch.version import __version__"}
    write_files(files | {"distributed.py": ""}, tmp_path / "packages/torch")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "packages"))


@pytest.mark.parametrize(
    "words",
    [
        ["check", "-n", 2, TRAIN],
        ["check", "--reference", TRAIN, "true"],
        ["record", "--out", "trace", TRAIN],
        ["record", "--watch", "--out", "evidence", TRAIN],
        ["run", "--watch", "-n", 2, TRAIN],
        ["links", "-n", 2],
    ],
    ids=lambda words: " ".join(map(str, words[:2])),
)
def test_a_command_that_needs_libtorch_says_how_to_rebuild(other_torch, words):
    outcome = rankwise(*words)
    assert outcome.status == 2 and MESSAGE in outcome.text, outcome.text
    assert not list(Path().iterdir())


def test_an_import_that_needs_libtorch_says_how_to_rebuild(other_torch):
    done = subprocess.run([sys.executable, "-c", "import rankwise._linked"], capture_output=True, text=True)
    assert done.returncode == 1 and MESSAGE in done.stderr


def test_run_still_names_the_culprit_and_warns_once(other_torch):
    Path("fails.py").write_text("import os, torch\nassert os.environ['RANK'] != '1', 'planted'\n")
    outcome = rankwise("run", "-n", 2, "fails.py")
    assert (outcome.status, outcome.first["ranks"], outcome.first["cause"]) == (1, [1], "exception"), outcome.text
    assert outcome.text.count(MESSAGE) == 1


def test_triage_and_diff_still_work(other_torch):
    assert rankwise("triage", PROGRAMS.parent / "failure/logs/samples/slurm_oom_kill.log").first["ranks"] == [6]
    np.save("a.npy", np.ones(4))
    np.save("b.npy", np.zeros(4))
    assert rankwise("diff", "a.npy", "b.npy").verdict == "mismatch"


def test_another_build_of_the_same_release_is_accepted():
    assert _build.mismatch(_built.TORCH.partition("+")[0] + "+rocm7") is None


@pytest.mark.parametrize(
    ("origin", "last_words"),
    [
        ({"url": "file:///a%20b", "dir_info": {"editable": True}}, [_built.SOURCE, "clean", "all"]),
        ({"url": "file:///a%20b", "dir_info": {}}, ["--no-deps", "--no-cache-dir", "/a b"]),
        ({"url": "file:///r", "vcs_info": {"vcs": "git", "commit_id": "c0"}}, ["--no-cache-dir", "git+file:///r@c0"]),
        ({"url": "file:///rankwise.whl", "archive_info": {}}, ["--no-cache-dir", _built.SOURCE]),
    ],
)
def test_the_command_builds_what_was_installed(monkeypatch, origin, last_words):
    installed = SimpleNamespace(read_text=lambda name: json.dumps(origin))
    monkeypatch.setattr(importlib.metadata, "distribution", lambda name: installed)
    words = shlex.split(_build.mismatch("2.1.0+cpu").partition(MESSAGE)[2])
    assert words[-len(last_words) :] == last_words
