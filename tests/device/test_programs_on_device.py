"""The test device has streams that lag, a thread for backward passes, and a backend that returns at once."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from driver import rankwise

HERE = Path(__file__).parent


ON_THE_ACCELERATOR = """
import sys, torch, torch.distributed as dist
device = torch.accelerator.current_accelerator()
dist.init_process_group(dist.get_default_backend_for_device(device))
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).to(device)
if device.type == "toy" and "--bug" in sys.argv:
    model[1].forward = lambda x: x.tanh() * 1.01
optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
for batch in torch.randn(4, 8, 8):
    model(batch.to(device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.slow
@pytest.mark.parametrize("sketches_all", ["0", "1"], ids=["whole", "sketched"])
@pytest.mark.parametrize("bug", [[], ["--bug"]], ids=["sound", "wrong_kernel"])
def test_an_accelerator_is_held_against_the_cpu(bug, sketches_all, monkeypatch):
    monkeypatch.setenv("RANKWISE_SKETCH_ALL", sketches_all)
    Path("job.py").write_text(ON_THE_ACCELERATOR)
    outcome = rankwise("check", "-n", 1, "--reference-device", "cpu", "job.py", *bug)
    assert outcome.status == len(bug) and outcome.report["basis"] == "reference", outcome.text
    assert "reference ran on cpu" in outcome.text
    assert not bug or (outcome.first["phase"], outcome.first["name"]) == ("forward", "1"), outcome.text


@pytest.mark.slow
def test_a_devices_sketches_have_the_digests_of_the_cpus(monkeypatch):
    monkeypatch.setenv("RANKWISE_SKETCH_ALL", "1")
    Path("job.py").write_text(ON_THE_ACCELERATOR)
    outcome = rankwise("check", "-n", 1, "--reference-device", "cpu", "--exact", "--out", "out", "job.py")
    assert outcome.verdict == "identical", outcome.text
    assert '"whole":false' in Path("out/actual/rank-0-of-1.jsonl").read_text()


WITHOUT_FLOAT64 = """
import torch
def product(left, right):
    assert left.dtype != torch.float64, "no float64 on this device"
    return (left.cpu() @ right.cpu()).to(left.device)
library = torch.library.Library("aten", "IMPL")
library.impl("mm", product, "PrivateUse1")
"""


@pytest.mark.slow
def test_a_device_without_float64_is_sketched_on_the_host(monkeypatch):
    monkeypatch.setenv("RANKWISE_SKETCH_ALL", "1")
    Path("job.py").write_text(WITHOUT_FLOAT64 + ON_THE_ACCELERATOR)
    outcome = rankwise("check", "-n", 1, "--reference-device", "cpu", "--out", "out", "job.py")
    assert outcome.verdict in ("identical", "rounding") and not outcome.report["not_compared"], outcome.text
    assert '"whole":false' in Path("out/actual/rank-0-of-1.jsonl").read_text()


def test_assert_close_decides_on_the_device_and_explains_on_the_host():
    program = """
import torch
from agreement import assert_agrees, raised_by
from rankwise import assert_close
expected = torch.arange(1000.0).to("toy")
close = expected * (1 + 2e-7)
with torch.profiler.profile() as profile:
    assert_close(close, expected)
names = {event.name for event in profile.events()}
assert "aten::isclose" in names and "aten::narrow" not in names
assert assert_agrees(expected * 2, expected).cause == "scale"
assert assert_agrees(expected.cpu(), expected).cause == "attributes"

# Another stream writes between the device's decision and the copy to the host.
class WritesLate(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator is torch.ops.aten.all.default:
            memory.copy_(expected)
        return result

late = torch.zeros_like(expected)
memory = late.data
with WritesLate():
    assert "another stream was still writing" in " ".join(str(raised_by(assert_close, late, expected)).split())
"""
    environment = os.environ | {"PYTHONPATH": f"{HERE}:{HERE.parent}"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_more_ranks_than_devices_go_through_our_backend(monkeypatch):
    monkeypatch.setenv("TOY_DEVICES", "2")
    outcome = rankwise("check", "-n", 4, HERE.parent / "accelerator/programs/streams.py", "reduce")
    assert outcome.verdict == "rounding", outcome.text
    assert {
        "name": "the links between GPUs, and the backend queued",
        "why": "the ranks shared 2 GPUs, so the rankwise backend joined them through the host's memory",
    } in outcome.report["unchecked"]


FAILS_WHEN_DELAYED = """
import os, runpy, sys
if "delayed-side" in os.environ["RANKWISE_RECORD"]:
    os.abort()
sys.argv = [{0!r}, "branch"]
runpy.run_path({0!r})
"""


@pytest.mark.slow
def test_streams_are_unchecked_if_a_delayed_run_crashes():
    Path("job.py").write_text(FAILS_WHEN_DELAYED.format(str(HERE.parent / "accelerator/programs/streams.py")))
    outcome = rankwise("check", "-n", 2, "job.py")
    (why,) = [item["why"] for item in outcome.report["unchecked"] if item["name"] == "races between streams"]
    assert why.startswith("a run with delayed streams failed"), outcome.text
    assert "delaying streams changed nothing" not in outcome.text


DRAWS = """
import sys, torch, torch.distributed as dist, torch.nn.functional as F
import flash_attn.flash_attn_interface as flash_attn
dist.init_process_group("queued")
rank, world = dist.get_rank(), dist.get_world_size()

class Noisy(torch.nn.Linear):
    def forward(self, x):
        state = torch.toy.get_rng_state()
        y = super().forward(x)
        y = {}
        if "tracked" in sys.argv:
            torch.toy.set_rng_state(state)
        return y

torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(Noisy(8, 8).to("toy"))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
batches = torch.randn(4, 16, 8)
torch.toy.manual_seed(rank)
for batch in batches:
    model(batch.chunk(world)[rank].to("toy")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("draw", "words", "verdict"),
    [
        ("y + torch.randn_like(y)", [], "rounding"),
        ("F.dropout(y)", [], "rounding"),
        ("torch.native_dropout(y, 0.5, True)[0]", [], "consistent"),
        ("flash_attn.flash_attn_func(y, dropout_p=0.5)", ["tracked"], "consistent"),
    ],
    ids=["replayed", "dropout", "fused", "fused_under_a_tracker"],
)
def test_draws_of_the_devices_generator_give_no_false_alarm(draw, words, verdict):
    Path("flash_attn").mkdir()
    Path("flash_attn/flash_attn_interface.py").write_text(
        "import torch\ndef flash_attn_func(x, dropout_p): return torch.native_dropout(x, dropout_p, True)[0]"
    )
    Path("job.py").write_text(DRAWS.format(draw))
    outcome = rankwise("check", "-n", 2, "--keep-dropout", "job.py", *words)
    assert outcome.verdict == verdict, outcome.text


CLIPS_IN_ONE_KERNEL = """
import torch, torch.distributed as dist
dist.init_process_group("queued")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to("toy"))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in torch.randn(4, 8, 8):
    (model(batch.chunk(world)[rank].to("toy")).square().mean() * world).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=True)
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.slow
def test_gradients_are_compared_as_they_were_before_a_foreach_kernel_clipped_them():
    Path("job.py").write_text(CLIPS_IN_ONE_KERNEL)
    outcome = rankwise("check", "-n", 2, "--out", "out", "job.py")
    assert outcome.first["cause"] == "scale", outcome.text
    assert "Exception in RecordFunction" not in Path("out/actual/logs/rank-0.log").read_text()
