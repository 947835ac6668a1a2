"""Several ranks differ from one by a few rounding units, at a place where that makes a large difference."""

import argparse

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("edge", choices=["relu", "adam"])
parser.add_argument("--far", action="store_true", help="differ by more than rounding")
args = parser.parse_args()
dist.init_process_group("gloo")
several = dist.get_world_size() > 1
UNIT = 2.0**-23


class Level(nn.Module):
    def forward(self, x):
        return x + (1000 if args.far else 8) * UNIT * (several and args.edge == "relu")


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.level = Level()
        self.weight = nn.Parameter(torch.ones(64))

    def forward(self, x):
        # The gate's input is 4 units below zero, and only its slope reaches the gradient.
        gate = torch.relu(self.level(x) - (1.5 + 4 * UNIT) + (self.weight - self.weight.detach()))
        return gate + self.weight * x


model = Gated()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-20)
model(torch.tensor([1.5 if args.edge == "relu" else 1.0, *[1.0] * 63])).sum().backward()
if args.edge == "adam":
    model.weight.grad[0] = -1e-9 if several else 1e-9
optimizer.register_step_post_hook(lambda *_: model.weight.data[1].add_(0.02 if several and args.far else 0))
optimizer.step()
