"""What the programs in this folder share. Each takes a variant and a bug, which is planted on several ranks only."""

import argparse
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn


@dataclass(frozen=True)
class Job:
    variant: str
    bug: str | None
    rank: int
    world: int
    seed: int

    def seed_by_rank(self) -> None:
        torch.manual_seed(1000 * self.seed + 1 + self.rank)


def start() -> Job:
    parser = argparse.ArgumentParser()
    parser.add_argument("variant")
    parser.add_argument("--bug")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    seed, world = int(os.environ.get("PROGRAM_SEED", 0)), dist.get_world_size()
    torch.manual_seed(seed)
    return Job(args.variant, args.bug if world > 1 else None, dist.get_rank(), world, seed)


def mlp(inputs: int = 12, outputs: int = 3) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 24), nn.Tanh(), nn.Linear(24, outputs))


def step(optimizer: torch.optim.Optimizer, loss: torch.Tensor, job: Job) -> None:
    (loss * job.world if job.bug == "summed" else loss).backward()
    optimizer.step()
    optimizer.zero_grad()
