"""Correct but unusual ways to call an optimizer's step(). The fault is a sum of gradients, unless it is named."""

import contextlib

import scaffold
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def each_group(swaps_groups):
    """ZeRO-1, with a flat master and a step() for each group. The master of the vectors is all ones and zeros."""
    groups = [[p for p in model.parameters() if p.dim() == dims] for dims in (2, 1)]
    masters = [flat(group).chunk(job.world)[job.rank].clone().requires_grad_() for group in groups]
    optimizer = torch.optim.SGD([{"params": [master]} for master in masters], 0.05)
    every = optimizer.param_groups

    def step(_):
        for options, group, master in zip(every, groups, masters, strict=True):
            master.grad = flat(p.grad for p in group).chunk(job.world)[job.rank]
            optimizer.param_groups = [options] if swaps_groups else every
            optimizer.step()
            optimizer.param_groups, master.grad = every, None
        for group, master in zip(groups, masters, strict=True):
            parts = [torch.empty_like(master) for _ in range(job.world)]
            dist.all_gather(parts, master.detach())
            for p, values in zip(group, torch.cat(parts).split([p.numel() for p in group]), strict=True):
                p.data.copy_(values.view_as(p))

    return step


class Refusing(torch.optim.SGD):
    refuses = False

    def step(self):
        if self.refuses:
            raise FloatingPointError("this step is refused")
        return super().step()


def raising(retries):
    optimizer = Refusing(model.parameters(), 0.05)

    def step(number):
        optimizer.refuses = number == 0 or (job.bug == "one_rank" and job.rank == number == 1)
        with contextlib.suppress(FloatingPointError):
            optimizer.step()
        if retries and optimizer.refuses:
            optimizer.refuses = False
            optimizer.step()

    return step


def each_parameter():
    optimizers = [torch.optim.AdamW([p], 1e-3) for p in model.parameters()]
    return lambda _: [optimizer.step() for optimizer in optimizers]


def fused():
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    model[-1].register_forward_hook(lambda module, inputs, output: output.half().float())
    return lambda _: (scaler.step(optimizer), scaler.update())


def compiled():
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    get_state_dict(model, optimizer)
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    return lambda _: step()


WAYS = {
    "swapped_groups": lambda: each_group(True),
    "one_gradient_at_a_time": lambda: each_group(False),
    "skipped": lambda: raising(False),
    "retried": lambda: raising(True),
    "each_parameter": each_parameter,
    "fused": fused,
    "compiled": compiled,
}
parser = scaffold.make_parser(__doc__, ["gradient_sum", "late_sum", "one_rank"])
parser.add_argument("way", choices=list(WAYS))
with scaffold.start(parser) as job:
    model = nn.Sequential(nn.Linear(scaffold.FEATURES, 24), nn.LayerNorm(24), nn.Linear(24, 4))
    for layer in model[::2]:
        nn.init.zeros_(layer.bias)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**21, enabled=job.args.way == "fused")
    step = WAYS[job.args.way]()
    for number, (x, y) in enumerate(list(job.local_batches()) * 4):
        model.zero_grad()
        scaler.scale(F.mse_loss(model(x)[:, :3], y)).backward()
        for p in model.parameters():
            dist.all_reduce(p.grad)
            p.grad /= 1 if job.bug == "gradient_sum" or (job.bug == "late_sum" and number == 2) else job.world
        step(number)
