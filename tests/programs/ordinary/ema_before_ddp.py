"""Ranks seed differently, and an average of the weights is made before DDP broadcasts them.

Its first update overwrites it, except with --bug. With --evaluate it is then called.
"""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Task(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.average = copy.deepcopy(net).eval()
        self.net = nn.parallel.DistributedDataParallel(net)

    def forward(self, x, y):
        return nn.functional.mse_loss(self.net(x), y)


dist.init_process_group("gloo")
torch.manual_seed(0)
rows = TensorDataset(torch.randn(64, 12), torch.randn(64, 3))
torch.manual_seed(42 + dist.get_rank())
task = Task(nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 3)))
optimizer = torch.optim.SGD(task.net.parameters(), lr=0.1)
for step, (x, y) in enumerate(DataLoader(rows, 4, sampler=DistributedSampler(rows))):
    optimizer.zero_grad()
    task(x, y).backward()
    optimizer.step()
    with torch.no_grad():
        for slow, fast in zip(task.average.parameters(), task.net.parameters(), strict=True):
            slow.copy_(fast if step == 0 and "--bug" not in sys.argv else slow.lerp(fast, 0.01))
        if "--evaluate" in sys.argv:
            task.average(x)
dist.destroy_process_group()
