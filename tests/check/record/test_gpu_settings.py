"""What the recorder does for a GPU, as far as that can be seen without one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from driver import rankwise


def run_python(program, **environment):
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


KERNELS = """
import types, torch
from rankwise._record import kernels
backends = torch.backends

def facts_of(model, keeps):
    facts = {}
    trace = types.SimpleNamespace(settings=types.SimpleNamespace(keep_kernels=keeps), note_fact=facts.setdefault)
    kernels.before_pass(trace, model, is_on_accelerator=True)
    return list(facts)

assert facts_of(torch.nn.Linear(1, 1), True) == [] and facts_of(torch.nn.Conv1d(1, 1, 1), True) == ["tf32"]
backends.cudnn.benchmark = True
for line in ("backends.cuda.matmul.allow_tf32 = True", "torch.set_float32_matmul_precision('medium')",
             "backends.cuda.matmul.fp32_precision = 'tf32'", "backends.fp32_precision = 'tf32'"):
    exec(line)
    assert facts_of(torch.nn.Linear(1, 1), False) == ["kernels"]
    assert not (backends.cuda.matmul.allow_tf32 or backends.cudnn.allow_tf32 or backends.cudnn.benchmark), line
    assert facts_of(torch.nn.Conv1d(1, 1, 1), True) == [], line
assert torch.is_deterministic_algorithms_warn_only_enabled() and not torch.utils.deterministic.fill_uninitialized_memory
"""


def test_tf32_is_off_whichever_interface_has_switched_it_on():
    run_python(KERNELS)


SHARING = """
import os, torch
from rankwise._launch import shared_gpus
from rankwise._record import devices

chosen = []
shared_gpus.count_gpus, torch.cuda._raw_device_count_nvml = lambda: 2, lambda: 8
torch.cuda.set_device = lambda device: chosen.append(device)
torch.accelerator.current_stream = lambda device=None, /: device
devices.begin("")
assert torch.accelerator.current_stream() is None
for device in (1, 2, "cuda:3", torch.device("cuda", 4), "cuda", "cpu"):
    torch.cuda.set_device(device)
is_shared = chosen == [1, 0, "cuda:1", torch.device("cuda", 0), "cuda", "cpu"]
assert is_shared == ("NCCL_HOSTID" in os.environ) == (torch.cuda.device_count() == 5) == {}, chosen
"""


@pytest.mark.parametrize(
    ("variables", "is_shared"),
    [({}, True), ({"WORLD_SIZE": "10"}, False), ({"CUDA_VISIBLE_DEVICES": "3,4"}, False)],
    ids=["too_few_gpus", "several_hosts", "placed_by_a_launcher"],
)
def test_indices_wrap_around_only_if_the_host_has_too_few_gpus(variables, is_shared):
    job = {"LOCAL_WORLD_SIZE": "5", "WORLD_SIZE": "5", "CUDA_VISIBLE_DEVICES": "", "RANKWISE_VISIBLE_DEVICES": ""}
    run_python(SHARING.format(is_shared), **job | variables)


# The graph has no driver behind it. What it captures differs between the runs.
GRAPH_OF_A_STEP = """
import os, torch, torch.distributed as dist
from rankwise._record.adapters import graphs

class Graph:
    capture_begin = capture_end = replay = lambda self: None

graphs.follow(Graph)
graph = Graph()
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)

def step(x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()

for _ in range(2):
    step(torch.ones(2, 4))
graph.capture_begin()
step(torch.full((2, 4), float(dist.get_world_size())))
graph.capture_end()
graph.replay()
raise SystemExit("a replayed step was not the end")
"""


def test_nothing_is_read_in_a_capture_and_a_replayed_step_ends_the_run():
    Path("graph.py").write_text(GRAPH_OF_A_STEP)
    outcome = rankwise("check", "-n", 2, "graph.py")
    assert outcome.verdict == "identical" and "2 optimizer steps" in outcome.report["subject"], outcome.text
    assert "the steps inside CUDA graphs" in [each["name"] for each in outcome.report["unchecked"]]


PACKED = """
import os, torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
value = int(os.environ["WORLD_SIZE"])
model.packed = torch.nn.Parameter(torch.full((8,), value, dtype=torch.uint8).view(torch.float4_e2m1fn_x2), False)
model(torch.ones(2, 4))
"""


@pytest.mark.slow
def test_a_packed_weight_is_compared_as_bytes():
    Path("packed.py").write_text(PACKED)
    outcome = rankwise("check", "-n", 2, "packed.py")
    assert (outcome.verdict, outcome.first["phase"], outcome.first["name"]) == ("mismatch", "init", "packed"), (
        outcome.text
    )


# Stands in for torchao's layer.
FLOAT8_LINEAR = """
import torch

class Float8Linear(torch.nn.Linear):
    def forward(self, x):
        scale = 448 / x.detach().abs().max()
        return super().forward((x * scale).to(torch.float8_e4m3fn).float() / scale)
"""

FLOAT8_TRAINING = """
import torch, torch.distributed as dist
from torchao.float8.float8_linear import Float8Linear
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(Float8Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in torch.randn(4, 16, 8):
    model(batch.chunk(dist.get_world_size())[dist.get_rank()]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.slow
def test_fp8_scales_from_each_ranks_batch_leave_the_verdict_to_the_rules():
    Path("torchao/float8").mkdir(parents=True)
    Path("torchao/__init__.py").touch()
    Path("torchao/float8/float8_linear.py").write_text(FLOAT8_LINEAR)
    Path("train.py").write_text(FLOAT8_TRAINING)
    outcome = rankwise("check", "-n", 2, "train.py")
    assert outcome.verdict == "consistent" and "FP8 scales" in outcome.report["reason"], outcome.text
