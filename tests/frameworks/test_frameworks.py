"""Checks of programs that use the real frameworks, which `make test-frameworks` installs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from driver import arguments_of, assert_as_labelled, load_cases, rankwise

pytestmark = pytest.mark.frameworks

PACKAGES = Path(sys.prefix, "frameworks")
CASES = load_cases(Path(__file__).with_name("programs"))


@pytest.fixture(autouse=True)
def frameworks(monkeypatch):
    assert (PACKAGES / "main").is_dir(), "run make test-frameworks"
    monkeypatch.setenv("PYTHONPATH", str(PACKAGES / "main"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(PACKAGES / "extensions"))
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")


def build_deepspeed_extensions(case):
    """Outside any check, so that one build serves all cases."""
    builders = ["ShareMemCommBuilder", *["CPUAdamBuilder"] * ("--offload" in case["args"])]
    program = f"import deepspeed\nfor name in {builders}: deepspeed.get_accelerator().create_op_builder(name).load()"
    subprocess.run([sys.executable, "-c", program], check=True)


def facts_of(run):
    events = (json.loads(line) for log in Path("out", run).glob("*.jsonl") for line in log.read_text().splitlines())
    return {event["name"]: event["detail"] for event in events if event["event"] == "fact"}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_check_gives_the_labelled_answer_with_a_framework(case, monkeypatch):
    if case["script"].startswith("megatron"):
        monkeypatch.setenv("PYTHONPATH", str(PACKAGES / "megatron"), prepend=os.pathsep)
    if case["script"].startswith("deepspeed"):
        build_deepspeed_extensions(case)
    assert_as_labelled(case, rankwise("check", "--out", "out", *arguments_of(case)))
    for place, detail in case.get("facts", {}).items():
        run, name = place.split("/")
        assert re.search(detail, facts_of(run)[name])
