"""Each rank draws its own random batch inside the loop, so one process never sees the other ranks' data."""

import scaffold
import torch
import torch.nn.functional as F
from networks import Regressor
from torch.nn.parallel import DistributedDataParallel

with scaffold.start(scaffold.make_parser(__doc__)) as job:
    model = DistributedDataParallel(Regressor())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    torch.manual_seed(job.args.seed + 1 + job.rank)
    for _ in range(scaffold.STEPS):
        optimizer.zero_grad()
        loss = F.mse_loss(model(torch.randn(8, scaffold.FEATURES)), torch.randn(8, scaffold.TARGETS))
        loss.backward()
        optimizer.step()
        job.print_mean(loss)
