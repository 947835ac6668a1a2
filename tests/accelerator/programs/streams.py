"""Work on a side stream, on any accelerator. Each bug leaves out one call that orders it."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("variant", choices=["branch", "module", "prefetch", "reduce"])
parser.add_argument("--bug", choices=["main_not_awaited", "side_not_awaited", "not_recorded", "call_not_awaited"])
args = parser.parse_args()
torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
device = torch.device(torch.accelerator.current_accelerator().type, torch.accelerator.current_device_index())
dist.init_process_group(dist.get_default_backend_for_device(device))
rank, world = dist.get_rank(), dist.get_world_size()
main, side = torch.accelerator.current_stream(), torch.Stream(device)
torch.manual_seed(int(os.environ.get("PROGRAM_SEED", 0)))


def on_side_stream(function, tensor):
    if args.bug != "main_not_awaited":
        side.wait_stream(main)
    with side:
        result = function(tensor)
    if args.bug != "not_recorded":
        tensor.record_stream(side)
    return result


def awaited(tensor):
    if args.bug != "side_not_awaited":
        main.wait_stream(side)
    tensor.record_stream(main)
    return tensor


class Gate(nn.Module):
    """Its caller waits for the output."""

    def forward(self, x):
        return on_side_stream(torch.sigmoid, x)


class Gated(nn.Module):
    """With the variants `branch` and `module`, the gate is computed beside the other layers."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 4)
        self.gate = Gate() if args.variant == "module" else Gate().forward

    def forward(self, x):
        hidden = self.first(x)
        if args.variant not in ("branch", "module"):
            return self.last(self.second(hidden).tanh())
        gate = self.gate(hidden.detach() * 2)
        return self.last(self.second(hidden).tanh() * awaited(gate))


def prefetched(batches):
    upcoming = None
    for batch in batches:
        ready = upcoming if upcoming is None else awaited(upcoming)
        upcoming = on_side_stream(torch.tanh, batch + 1)
        if ready is not None:
            yield ready


def average(gradient):
    work = dist.all_reduce(gradient, async_op=True)
    if args.bug == "call_not_awaited":
        gradient.sum()
    work.wait()
    gradient /= world


model = Gated().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
batches = [batch.chunk(world)[rank].to(device) for batch in torch.randn(6, 16, 32)]
for x in prefetched(batches) if args.variant == "prefetch" else batches:
    F.mse_loss(model(x), x[:, :4].sin()).backward()
    for parameter in model.parameters():
        average(parameter.grad)
    optimizer.step()
    optimizer.zero_grad()
