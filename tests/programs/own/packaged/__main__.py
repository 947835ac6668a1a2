"""Train the package's classifier under DDP."""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

from .model import CHANNELS, CLASSES, SignalClassifier

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--bug", choices=["loss_divided_by_world"])
args = parser.parse_args()

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(args.seed)
model = DistributedDataParallel(SignalClassifier())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
source = torch.Generator().manual_seed(args.seed + 1)
for _ in range(4):
    signals = torch.randn(12, CHANNELS, 15, generator=source)
    labels = torch.randint(CLASSES, (12,), generator=source)
    optimizer.zero_grad()
    loss = F.cross_entropy(model(signals.chunk(world)[rank]), labels.chunk(world)[rank])
    (loss / world if args.bug else loss).backward()
    optimizer.step()
    total = loss.detach() / world
    dist.all_reduce(total)
    if rank == 0:
        print(f"loss {total.item():.6f}")
dist.destroy_process_group()
