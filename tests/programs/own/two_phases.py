"""Training in two phases: a frozen layer that is unfrozen later, or trial steps that only rank 0 takes."""

import copy

import scaffold
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

parser = scaffold.make_parser(__doc__, ["not_wrapped_again"])
parser.add_argument("--trials", type=int, default=0)
with scaffold.start(parser) as job:
    model = nn.Sequential(nn.Linear(scaffold.FEATURES, 8), nn.Tanh(), nn.Linear(8, scaffold.TARGETS))
    for _ in range(job.args.trials if job.rank == 0 else 0):
        trial, (x, y) = copy.deepcopy(model), scaffold.samples(8, 0)
        F.mse_loss(trial(x), y).backward()
        torch.optim.SGD(trial.parameters(), 0.1).step()
    dist.barrier()
    model[0].requires_grad_(job.args.trials > 0)
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
    for step, (x, y) in enumerate([*job.local_batches()] * 2):
        if step == 4:
            model[0].requires_grad_(True)
            wrapped = wrapped if job.bug else DistributedDataParallel(model)
        optimizer.zero_grad()
        F.mse_loss(wrapped(x), y).backward()
        optimizer.step()
