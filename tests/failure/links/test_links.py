"""`rankwise links` on stock Gloo, and on a backend that flips one bit on one link."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from driver import RANKWISE, TORCHRUN, rankwise
from old_torch import IS_OLD

needs_a_python_backend = pytest.mark.skipif(IS_OLD, reason="PyTorch 2.9 lets no Python class be a Backend")
FLIPPING = ["--backend", "flipping", "--import", "flipping_backend"]
EXCHANGE = """
import flipping_backend, torch, torch.distributed as dist
dist.init_process_group("flipping")
for root in range(dist.get_world_size()):
    dist.broadcast(torch.full((8,), float(dist.get_rank())), root)
dist.destroy_process_group()
"""


@pytest.fixture(autouse=True)
def backend_is_importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)


def operations(report):
    return {operation["name"]: operation for operation in report["matrix"]["operations"]}


def states(report):
    return {(link["sender"], link["receiver"]): link["state"] for link in report["matrix"]["links"]}


def test_stock_gloo_is_wrong_for_strided_tensors_and_right_for_all_else():
    outcome = rankwise("links", "-n", 2, "--device", "cpu")
    assert (outcome.status, outcome.verdict) == (1, "failed"), outcome.text
    assert [(found["cause"], found["name"], found["links"]) for found in outcome.report["findings"]] == [
        ("transport", "scatter", [])
    ]
    assert "column slices" in operations(outcome.report)["scatter"]["wrong"]
    assert "contiguous tensors and all links are fine" in outcome.text
    assert all(link["latency_seconds"] > 0 < link["bytes_per_second"] for link in outcome.report["matrix"]["links"])


@needs_a_python_backend
def test_a_flipped_bit_is_pinned_to_its_link(monkeypatch):
    monkeypatch.setenv("FLIPPED_LINK", "2,1")
    outcome = rankwise("links", "-n", 3, *FLIPPING)
    assert outcome.status == 1, outcome.text
    assert [(found["cause"], found["links"]) for found in outcome.report["findings"]] == [("transport", [[2, 1]])]
    assert {link: state for link, state in states(outcome.report).items() if state != "ok"} == {(2, 1): "wrong"}
    assert operations(outcome.report)["all_reduce"]["over_bad_links"] > 0


@needs_a_python_backend
def test_without_the_flip_the_backend_passes_under_torchrun():
    command = [*TORCHRUN, "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2", "--no-python", RANKWISE]
    done = subprocess.run([*command, "links", "--json", "-", *FLIPPING], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["verdict"] == "ok" and states(report) == {(0, 1): "ok", (1, 0): "ok"}
    assert "column slices" in operations(report)["scatter"]["lacking"]
    assert operations(report)["all_to_all"]["lacking"] == ["everything"]


@needs_a_python_backend
def test_watch_pins_a_flipped_bit_to_its_link(monkeypatch):
    monkeypatch.setenv("FLIPPED_LINK", "1,0")
    Path("exchange.py").write_text(EXCHANGE)
    outcome = rankwise("run", "--watch", "-n", 2, "exchange.py")
    assert outcome.status == 1, outcome.text
    assert (outcome.first["cause"], outcome.first["links"]) == ("transport", [[1, 0]]), outcome.text


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["-n", 0], "not in range"),
        ([], "give the number of ranks"),
        (["-n", 1, "--backend", "glue"], "no backend 'glue'"),
    ],
)
def test_bad_usage_is_named(words, says):
    outcome = rankwise("links", *words)
    assert outcome.status == 2 and says in outcome.text, outcome.text
