"""Two pipeline stages, which learn their shapes from a pass over uninitialised memory."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe


class Attention(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.project = nn.Linear(8, 8)
        self.factor = factor

    def forward(self, x):
        projected = self.project(x)
        mixed = F.scaled_dot_product_attention(projected, projected, projected, is_causal=True)
        scaled = mixed * self.factor  # The planted line.
        return scaled.tanh()


torch.use_deterministic_algorithms(True)  # It fills uninitialised memory with NaN.
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = nn.Sequential(Attention(1), Attention(2 if "--bug" in sys.argv and world > 1 else 1))
if world > 1:
    model[1 - rank] = nn.Identity()
    schedule = ScheduleGPipe(PipelineStage(model, rank, world, torch.device("cpu")), 2, loss_fn=F.mse_loss)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    x, target = torch.randn(2, 4, 2, 12, 8)
    optimizer.zero_grad()
    if world == 1:
        F.mse_loss(model(x), target).backward()
    elif rank == 0:
        schedule.step(x)
    else:
        schedule.step(target=target)
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
