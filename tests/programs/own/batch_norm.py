"""DDP with BatchNorm, whose statistics are per rank: no one-process run computes the same."""

import scaffold
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

parser = scaffold.make_parser(__doc__, ["loss_divided_by_world"])
parser.add_argument("--frozen", action="store_true", help="use the running statistics, which makes the runs equal")
with scaffold.start(parser) as job:
    network = nn.Sequential(
        nn.Linear(scaffold.FEATURES, 18), nn.BatchNorm1d(18), nn.Tanh(), nn.Linear(18, scaffold.TARGETS)
    )
    model = DistributedDataParallel(network).train(not job.args.frozen)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y in job.local_batches():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        (loss / job.world if job.bug == "loss_divided_by_world" else loss).backward()
        optimizer.step()
        job.print_mean(loss)
