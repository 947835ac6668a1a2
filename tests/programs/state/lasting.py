"""State that lasts between steps: buffers, an average of the weights, optimizer state and learning rates."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from job import batches, bug, mlp, rank, step, summed, variant, world
from torch import nn
from torch.distributed.fsdp import fully_shard


class Centred(nn.Module):
    """Subtracts a running mean, and counts samples for the log."""

    def __init__(self):
        super().__init__()
        self.register_buffer("a_largest", torch.zeros(16))
        self.register_buffer("centre", torch.zeros(16))
        self.register_buffer("seen", torch.zeros((), dtype=torch.long))
        self.register_buffer("offset", torch.full((16,), float(rank if bug == "own_constant" else 0)))

    def forward(self, x):
        result = x - self.centre + self.offset
        mean = x.detach().mean(0)
        self.centre = self.centre.lerp(mean if bug == "own_centre" else summed(mean) / world, 0.1)
        self.a_largest += x.detach().amax(0)
        self.seen += len(x)
        return result


class Router(nn.Module):
    """Its bias evens out the load so slowly that no sample changes its expert in a few steps."""

    def __init__(self):
        super().__init__()
        self.register_buffer("bias", torch.zeros(16))

    def forward(self, x):
        chosen = F.one_hot((x + self.bias).argmax(1), 16)
        load = chosen.sum(0).float() if bug == "own_load" else summed(chosen.sum(0).float())
        self.bias += 1e-6 * (load.mean() - load).sign()
        return x * (1 + chosen)


middle = {"buffers": [Centred()], "router": [Router()], "batch_norm": [nn.BatchNorm1d(16)]}.get(
    variant.removesuffix("_average"), []
)
net = mlp(*middle)
average = copy.deepcopy(net).requires_grad_(False) if variant.endswith("average") else None
if variant == "sharded_average":
    model, average = fully_shard(net), fully_shard(average)
else:
    model = nn.parallel.DistributedDataParallel(net, broadcast_buffers=False)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01 * (1 + (bug == "rate" and rank == 1)))
scaler = torch.amp.GradScaler(
    "cpu", 256, growth_interval=1 + (bug == "scale" and rank == 1), enabled=variant == "scaler"
)
for number, (x, y) in enumerate(batches(14)):
    if bug == "reset" and rank == 1 and number == 2:
        optimizer.state.clear()
    if variant == "scaler":
        scaler.scale(F.mse_loss(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    else:
        step(optimizer, F.mse_loss(model(x), y))
    is_due = {"first_rank_average": rank == 0, "late_average": number % 6 == 5}.get(variant, True)
    if average is not None and is_due and bug != "never" and (bug != "first_rank_only" or rank == 0):
        with torch.no_grad():
            for slow, fast in zip(average.parameters(), net.parameters(), strict=True):
                (slow.lerp if bug == "out_of_place" else slow.lerp_)(fast, 0.1 * (world if bug == "decay" else 1))
            for slow, fast in zip(average.buffers(), net.buffers(), strict=True):
                slow.copy_(fast)
            if variant == "batch_norm_average":
                average.eval()(x)
dist.destroy_process_group()
