"""The program of docs/guides/tutorial.md: it fits a small network to a curve, and has one bug on several ranks."""

import os

import torch
import torch.distributed as dist
from torch import nn

rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world_size > 1:
    dist.init_process_group("gloo")

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

for step in range(20):
    inputs = torch.randn(64, 8).chunk(world_size)[rank]
    targets = inputs.sum(dim=1, keepdim=True).tanh()
    loss = nn.functional.mse_loss(model(inputs), targets)
    optimizer.zero_grad()
    loss.backward()
    if world_size > 1:
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
    optimizer.step()
    if rank == 0 and step in (0, 19):
        print(f"step {step}: loss {loss.item():.3g}")

if world_size > 1:
    dist.destroy_process_group()
