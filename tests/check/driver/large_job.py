"""A model that is large enough to be sketched, in several layouts. The bugs spoil one weight's gradient."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

parser = argparse.ArgumentParser()
parser.add_argument("--layout", default="ddp")
parser.add_argument("--bug", default="")
args = parser.parse_args()

if "SLURM_PROCID" in os.environ and "RANK" not in os.environ:
    os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE=os.environ["SLURM_NTASKS"])
    os.environ.update(MASTER_ADDR="host0", MASTER_PORT="29500")
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh("cpu", (world,))
torch.manual_seed(0)
net = model = nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512))
if args.layout == "ddp":
    model = nn.parallel.DistributedDataParallel(net)
elif args.layout == "fsdp":
    fully_shard(net, mesh=mesh)
else:
    parallelize_module(net, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
optimizer = torch.optim.AdamW(net.parameters(), 1e-3)
for batch in torch.randn(5, 48, 512):
    batch = batch if args.layout == "tensor" else batch.chunk(world)[rank]
    (model(batch) - batch).square().mean().backward()
    gradient = net[2].weight.grad
    gradient = gradient.to_local() if isinstance(gradient, DTensor) else gradient
    if args.bug == "scale" and world > 1:
        gradient *= 1.01
    if args.bug == "element" and rank == 1:
        gradient[5, 7] += 0.01
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
