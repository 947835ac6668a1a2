"""A two-layer regressor whose gradients are averaged by hand. It trains for ever."""

import argparse
import itertools
import os
from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--summed", default="", help="a parameter whose gradient is summed, not averaged")
parser.add_argument("--head", default="head", help="the name of the last layer")
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

rank, world = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
if world > 1:
    dist.init_process_group("gloo")
torch.manual_seed(args.seed)
layers = {"body": nn.Linear(16, 32), "act": nn.Tanh(), "drop": nn.Dropout(args.dropout), args.head: nn.Linear(32, 4)}
model = nn.Sequential(OrderedDict(layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
data = torch.Generator().manual_seed(1)
for step in itertools.count():
    x, y = (torch.randn(8, width, generator=data).chunk(world)[rank] for width in (16, 4))
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    for name, parameter in model.named_parameters():
        if world > 1:
            dist.all_reduce(parameter.grad)
            parameter.grad /= 1 if name == args.summed else world
    optimizer.step()
    print(f"rank {rank} of {world} finished step {step}")
