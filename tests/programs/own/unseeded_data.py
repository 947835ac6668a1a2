"""A toy script with no seed, in which every rank draws the data for itself before it trains."""

import scaffold
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = scaffold.make_parser(__doc__, ["wrapper_bypassed"])
parser.set_defaults(seed=None)
parser.add_argument("--loader", action="store_true", help="read the data through a DistributedSampler")
parser.add_argument("--whole", action="store_true", help="train on all of it on every rank")
parser.add_argument("--fsdp", action="store_true", help="FSDP2 in place of DDP")
with scaffold.start(parser) as job:
    data = TensorDataset(torch.randn(48, 12), torch.randn(48, 3))
    network = nn.Sequential(nn.Linear(12, 20), nn.Tanh(), nn.Linear(20, 3))
    mesh = init_device_mesh("cpu", (job.world,))
    model = fully_shard(network, mesh=mesh) if job.args.fsdp else DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batches = [data[:] if job.args.whole else data[job.rank :: job.world]] * 3
    for x, y in DataLoader(data, 8, sampler=DistributedSampler(data)) if job.args.loader else batches:
        optimizer.zero_grad()
        F.mse_loss((network if job.bug else model)(x), y).backward()
        optimizer.step()
