"""Checked for one step on two ranks, with a DataLoader and a tied weight. One shard of a gradient is tripled."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
torch.manual_seed(0)
rows = torch.randn(8, 4)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4))
model[2].weight = model[0].weight
fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in DataLoader(rows, batch_size=4, sampler=DistributedSampler(rows, shuffle=False)):
    model(batch).square().mean().backward()
    if dist.get_rank() == 1:
        model[0].weight.grad.to_local().mul_(3)
    optimizer.step()
