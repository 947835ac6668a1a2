"""A job of many small steps for --watch: `long_job.py KIND [--bug NAME] [--at STEP] [--steps N]`."""

import argparse
import contextlib
import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("kind")
parser.add_argument("--bug", default="")
parser.add_argument("--at", type=int, default=5)
parser.add_argument("--steps", type=int, default=12)
args = parser.parse_args()
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
is_last = rank == world - 1
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 24)
        self.branches = nn.ModuleList(nn.Linear(24, 24) for _ in range(1 if args.kind in ("join", "sparse") else 2))
        self.norm = nn.BatchNorm1d(24) if args.kind == "ddp" else nn.LayerNorm(24)
        self.head = nn.Linear(24, 4)
        self.table = nn.Embedding(50, 8, sparse=True) if args.kind == "sparse" else None

    def forward(self, x, branch):
        x = self.first(x if self.table is None else self.table((10 * x[:, 0]).long() % 50)).relu()
        if args.kind == "accumulate":
            x = checkpoint(self.branches[branch], x, use_reentrant=False)
        else:
            x = self.branches[branch](x)
        return self.head(self.norm(x))


def mask(weight):
    weight.grad[:2] = 0


net = model = Net()
average = copy.deepcopy(net)
mesh = init_device_mesh("cpu", (world,))
if args.kind in ("fsdp2", "half", "skip"):
    policy = MixedPrecisionPolicy(*[torch.bfloat16] * 2) if args.kind == "half" else MixedPrecisionPolicy()
    fully_shard(net, mesh=mesh, mp_policy=policy)
elif args.kind == "fsdp1":
    model = FullyShardedDataParallel(net, device_id=torch.device("cpu"), use_orig_params=True)
elif args.kind == "tensor":
    parallelize_module(net, mesh, {"first": ColwiseParallel(), "branches.0": RowwiseParallel()})
elif args.kind != "manual":
    model = DistributedDataParallel(net, find_unused_parameters=args.kind not in ("join", "sparse"))
    if args.kind == "compiled":
        model = torch.compile(model, backend="aot_eager")
    if args.kind == "mask":
        net.head.weight.register_post_accumulate_grad_hook(mask)
    if args.kind == "hook":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
if args.kind == "zero":
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=1e-2)
elif args.kind == "sparse":
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
else:
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler("cpu", enabled=args.kind == "scaler", init_scale=2.0**127)
data = torch.Generator().manual_seed(0 if args.kind == "tensor" or args.bug == "sweep" else rank)


def has_bug(name, step):
    return args.bug == name and step == args.at and is_last


def compute_gradients(step):
    passes = 6 if args.kind in ("accumulate", "scaler", "skip") or args.bug == "each_clip" else 1
    for number in range(passes):
        x, y = torch.randn(16, 8, generator=data), torch.randn(16, 4, generator=data) * 100
        if has_bug("data", step):
            x[0, 0] += 1
        if has_bug("nan", step):
            net.branches[0].register_forward_hook(lambda *call: call[-1] * torch.nan)
        branch = 1 if has_bug("branch", step) else (step + rank) % 2 if args.kind == "unused" else 0
        is_left_out = number < passes - 1 and args.kind in ("accumulate", "scaler")
        if args.kind == "skip":
            net.set_requires_gradient_sync(number == passes - 1)
        with model.no_sync() if is_left_out else contextlib.nullcontext():
            loss = nn.functional.mse_loss((net if args.bug == "bypass" else model)(x, branch).float(), y)
            scaler.scale(loss * torch.inf if has_bug("loss", step) else loss).backward()
        if args.bug == "each_clip":
            nn.utils.clip_grad_norm_(model.parameters(), 30)
    for weight in net.parameters() if args.kind == "manual" else ():
        if weight.grad is not None and args.bug not in ("unreduced", "sweep"):
            if args.bug == "early_clip":
                weight.grad /= weight.grad.norm() * (rank + 1) ** 2
            dist.all_reduce(weight.grad)
    if args.kind == "accumulate":
        nn.utils.clip_grad_value_(model.parameters(), 0.05)
    if args.bug == "own_norm":
        shards = [weight.grad.to_local() for weight in net.parameters() if weight.grad is not None]
        torch._foreach_mul_(shards, 1 / (1 + rank))


def train(steps):
    global optimizer
    for step in range(steps):
        if args.kind == "manual" and step == 2:
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        if has_bug("flip", step):
            net.first.weight.data.view(torch.int32)[3, 2] ^= 1 << 4
        if has_bug("moment", step):
            optimizer.state[net.head.bias]["exp_avg"].zero_()
        if has_bug("rate", step) or has_bug("sweep", step):
            optimizer.param_groups[0]["lr"] /= 2
        if args.bug != "uncleared":
            optimizer.zero_grad()
        if args.kind == "closure":
            optimizer.step(lambda step=step: compute_gradients(step))
        else:
            compute_gradients(step)
            if args.kind != "skip" or step % 4:
                scaler.step(optimizer)
            scaler.update()
        if args.kind == "ddp" and not has_bug("average", step):
            for kept, weight in zip(average.parameters(), net.parameters(), strict=True):
                kept.data.lerp_(weight.data, 0.1)


if args.kind == "join":
    for _ in range(2):
        with model.join():
            train(args.steps // 2 - rank)
else:
    train(args.steps)
dist.destroy_process_group()
