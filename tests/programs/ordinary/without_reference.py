"""Programs that have no equal in one process. Each rank mixes its batch by a factor of its own."""

import sys

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from start import mlp, start
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

job = start()
if job.variant.startswith("refuses") and job.world == 1:
    sys.exit("this job needs two ranks")
if job.variant == "too_large" and job.world == 1:
    torch.empty(2**50)
assert job.variant != "asserts" or job.world % 2 == 0, "the layout needs an even number of ranks"
data = TensorDataset(torch.randn(96, 12), torch.randn(96, 3))
job.seed_by_rank() if job.bug == "own_weights" else None
network = nn.Sequential(mlp(12, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 3))
is_manual = job.variant in ("manual", "centred", "refuses_manual")
if job.variant == "sharded":
    model = fully_shard(nn.Sequential(fully_shard(network[0]), *network[1:]))
elif job.variant in ("flat", "flat_original"):
    model = FullyShardedDataParallel(network, device_id=torch.device("cpu"), use_orig_params=job.variant != "flat")
else:
    model = network if is_manual else DistributedDataParallel(network)
parameters = list(model.parameters())
optimizer = torch.optim.SGD(parameters, 0.05 * (2 if job.bug == "rate" and job.rank == 1 else 1))
job.seed_by_rank()
np.random.seed(job.seed + (0 if job.variant == "one_factor" else job.rank))
for x, y in DataLoader(data, 12 // job.world if job.variant == "one_factor" else 6, sampler=DistributedSampler(data)):
    share = float(torch.distributions.Beta(2.0, 2.0).sample()) if job.variant == "torch" else np.random.beta(2, 2)
    order = torch.randperm(len(x)) if job.variant == "torch" else torch.arange(len(x)).roll(1)
    x, y = x.lerp(x[order], share), y.lerp(y[order], share)
    loss = F.mse_loss((network if job.bug == "bypassed" else model)(x), y)
    (loss * {"summed": job.world, "nan": float("nan")}.get(job.bug, 1)).backward()
    if job.bug == "clipped_early":
        nn.utils.clip_grad_norm_(parameters, 0.1)
    for parameter in parameters if is_manual else ():
        dist.all_reduce(parameter.grad)
        parameter.grad /= job.world
        if job.variant == "centred":
            parameter.grad -= parameter.grad.mean()
    local = [parameter.grad.to_local() for parameter in parameters] if job.bug == "own_norm" else []
    if local:
        torch._foreach_mul_(local, 0.1 / nn.utils.get_total_norm(local))
    elif job.variant.startswith("flat"):
        model.clip_grad_norm_(0.1)
    else:
        nn.utils.clip_grad_norm_(parameters, 0.1)
    optimizer.step()
    if job.bug != "uncleared" or job.rank == 0:
        optimizer.zero_grad()
