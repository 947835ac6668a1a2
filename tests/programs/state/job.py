"""The command line, process group, model and data that the programs in this folder share."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("variant")
parser.add_argument("--bug")
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()
variant, bug = args.variant, args.bug
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
seed = int(os.environ.get("PROGRAM_SEED", 0))
torch.manual_seed(seed)


def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.Tanh(), nn.Linear(16, 4))


def samples(count):
    generator = torch.Generator().manual_seed(100 + seed)
    x = torch.randn(count, 8, generator=generator)
    return x, torch.sin(x @ torch.randn(8, 4, generator=generator) / 2)


def batches(steps):
    """This rank's part of each global batch of 24 samples."""
    x, y = samples(24 * steps)
    return [(a.chunk(world)[rank], b.chunk(world)[rank]) for a, b in zip(x.split(24), y.split(24), strict=True)]


def summed(tensor):
    total = tensor.detach().clone()
    dist.all_reduce(total)
    return total


def step(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
