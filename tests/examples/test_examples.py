"""The examples give the verdicts that they advertise."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pytest

RANKWISE = Path(sys.executable).with_name("rankwise")
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
GPT = EXAMPLES / "gpt.py"
DISTILGPT2 = EXAMPLES / "finetune_distilgpt2.py"
TIMEOUT_SECONDS = 900


def check(*arguments: str | Path, status: int) -> dict[str, Any]:
    command = [RANKWISE, "check", "-n", "2", "--json", "-", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def assert_within_rounding(report: dict[str, Any]) -> None:
    assert (report["verdict"], report["first"]) == ("rounding", None)
    assert report["compared"] > 0


def assert_wrong_gradient(report: dict[str, Any], name: str) -> None:
    first = report["first"]
    assert (report["verdict"], first["step"], first["phase"], first["name"]) == ("mismatch", 0, "backward", name)


def peak_private_bytes(command: list[str | Path]) -> int:
    """Runs a command that must succeed. Mapped files are not counted: the kernel can drop their pages."""
    peak = 0
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with subprocess.Popen(command) as process:
        try:
            while process.poll() is None:
                assert time.monotonic() < deadline, f"{command} did not finish"
                if found := re.search(r"RssAnon:\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()):
                    peak = max(peak, int(found[1]) * 1024)
                time.sleep(0.005)
        finally:
            process.kill()
    assert process.returncode == 0
    return peak


@pytest.fixture(scope="module")
def distilgpt2() -> Path:
    """The example, with its model cached beforehand: what a checked run writes is private to that run."""
    from huggingface_hub import snapshot_download

    snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    return DISTILGPT2


def test_gpt_differs_only_by_rounding() -> None:
    assert_within_rounding(check(GPT, status=0))


def test_gpt_bug_is_found_in_the_parameter_that_ddp_skips() -> None:
    assert_wrong_gradient(check(GPT, "--bug", status=1), "position_embedding.weight")


@pytest.mark.download
def test_distilgpt2_differs_only_by_rounding_and_is_analysed_in_under_a_gigabyte(distilgpt2: Path) -> None:
    # Not tmp_path, which pytest keeps: these traces take gigabytes.
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        assert_within_rounding(check("--out", out, distilgpt2, status=0))
        peak = peak_private_bytes([RANKWISE, "diff", out / "reference", out / "actual", "--noise", out / "noise-1"])
    assert 0 < peak < 10**9


@pytest.mark.download
def test_distilgpt2_bug_is_found_in_the_tied_embedding(distilgpt2: Path) -> None:
    assert_wrong_gradient(check(distilgpt2, "--bug", status=1), "transformer.wte.weight")
