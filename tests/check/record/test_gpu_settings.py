"""What the recorder does for a GPU, as far as that can be seen without one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from driver import rankwise
from rankwise._record.devices import device_modules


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
backends.cuda.matmul.allow_fp16_accumulation = True
facts_of(torch.nn.Linear(1, 1), False)
narrow_sums = ("fp16_accumulation", "fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction")
assert not any(getattr(backends.cuda.matmul, f"allow_{name}") for name in narrow_sums)
assert torch.is_deterministic_algorithms_warn_only_enabled() and not torch.utils.deterministic.fill_uninitialized_memory
"""


def test_tf32_is_off_whichever_interface_has_switched_it_on():
    run_python(KERNELS)


@pytest.mark.parametrize("variable", ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS", "PMI_SIZE"])
def test_a_program_is_shown_a_device_for_each_of_its_launchers_ranks(monkeypatch, variable):
    monkeypatch.setenv(variable, "6")
    assert device_modules.device_count() == 6


SHARING = """
import os, torch
from rankwise._launch import device_count
from rankwise._record import devices

chosen = []
torch.version.cuda, torch._C._accelerator_getAccelerator = "13.0", lambda: torch.device("cuda")
device_count.count_nvidia_gpus, torch.cuda._raw_device_count_nvml = lambda: 2, lambda: 8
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


def test_a_build_for_cuda_shares_nothing_where_there_is_no_driver():
    program = SHARING.format(False).replace("lambda: 2, lambda: 8", "lambda: 0, lambda: ctypes.CDLL('libabsent.so')")
    run_python("import ctypes" + program, LOCAL_WORLD_SIZE="5", WORLD_SIZE="5", CUDA_VISIBLE_DEVICES="0")


SHARING_IN_TESTS = """
import os, types, torch
from rankwise._pytest import devices

chosen = []
torch.cuda.device_count, torch.cuda.set_device = lambda: 2, chosen.append
job = types.SimpleNamespace(device="cuda", world_size=5, backend=None)
assert devices.skip_reason(job, {"cuda": 2}) is None
devices.select(job, 3)
assert chosen == [1] and "NCCL_HOSTID" in os.environ and devices.backend_of(job) == "rankwise"
torch.version.cuda, torch.distributed.is_nccl_available = "13.0", lambda: True
del os.environ["RANKWISE_SHARING"]
assert devices.backend_of(job) == "nccl"
"""


def test_the_ranks_of_a_test_share_gpus_by_nccl_or_else_by_our_backend():
    run_python(SHARING_IN_TESTS, RANKWISE_SHARING="backend")


FUSED_ATTENTION = {
    "flash_attn/__init__.py": "from flash_attn.flash_attn_interface import flash_attn_func",
    "flash_attn/flash_attn_interface.py": "def flash_attn_func(q, k, v, dropout_p=0.0): return dropout_p",
    "xformers/ops/fmha.py": "def memory_efficient_attention(query, key, value, attn_bias=None, p=0.0): return p",
    "transformer_engine/pytorch.py": """
class DotProductAttention:
    def __init__(self, heads, channels, groups=None, attention_dropout=0.0): self.dropout = attention_dropout
""",
    "job.py": """
import torch, flash_attn, transformer_engine.pytorch as engine
from xformers.ops.fmha import memory_efficient_attention
assert flash_attn.flash_attn_func(1, 2, 3, 0.1) == memory_efficient_attention(1, 2, 3, p=0.1) == 0
assert engine.DotProductAttention(1, 2, attention_dropout=0.1).dropout == 0
torch.manual_seed(0)
torch.nn.Linear(2, 2)(torch.ones(2))
""",
}


def test_dropout_is_removed_from_other_libraries_attention():
    for name, text in FUSED_ATTENTION.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    outcome = rankwise("check", "-n", 2, "job.py")
    assert outcome.verdict == "identical" and "dropout was off" in outcome.text, outcome.text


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


TOTAL_IN_A_GRAPH = """
import torch
from rankwise._record import numbers

class Overwritten(torch.Tensor):
    # Only a build for CUDA can mark a tensor as PyTorch's graphs do.
    def detach(self):
        raise RuntimeError("accessing tensor output of CUDAGraphs that has been overwritten by a subsequent run")

numbers._reduced.extend([torch.ones(1).as_subclass(Overwritten), torch.tensor([6.0])])
assert numbers._follows_from_reduction(3.0, 2) and not numbers._follows_from_reduction(0.5, 2)
"""


def test_a_reduced_total_whose_memory_a_graph_has_taken_back_is_passed_over():
    run_python(TOTAL_IN_A_GRAPH)
