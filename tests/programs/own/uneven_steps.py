"""One rank falls behind the others, by leaving out a step or by making a call of its own."""

import scaffold
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

parser = scaffold.make_parser(__doc__, ["skip", "extra_call", "lone_receive"])
parser.add_argument("--at", type=int, default=1)
with scaffold.start(parser) as job:
    model = nn.Sequential(nn.Linear(scaffold.FEATURES, 8), nn.Tanh(), nn.Linear(8, scaffold.TARGETS))
    model = model if job.bug == "lone_receive" else DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, (x, y) in enumerate([*job.local_batches()] * 2):
        bug = job.bug if (job.rank, step) == (1, job.args.at) else None
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        if bug == "extra_call":
            dist.barrier()
        if bug == "lone_receive":
            dist.recv(torch.zeros(1), 0)
        if bug != "skip":
            optimizer.step()
