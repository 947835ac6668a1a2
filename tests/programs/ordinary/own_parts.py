"""Equal global batches from data that the ranks divide by themselves, so a step has other samples than in one process.

ranges, tokens, accumulated: each rank reads a range with no DataLoader, as samples, as a row of tokens, or in passes.
wrapped, stream: those batches, or their samples, pass through a DataLoader. workers: its workers take turns.
packed, shuffled: each rank does that to its own share. dealt: each takes every Nth sample, so the steps do agree.
"""

import numpy as np
import torch
import torch.nn.functional as F
from start import mlp, start
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

job = start()
data = torch.randint(500, (960,)) if job.variant == "tokens" else torch.randn(960, 12)
passes = 4 // job.world if job.variant == "accumulated" else 1
size = 24 // job.world // passes


def own_samples():
    rank = 1 if job.bug == "same_part" and job.rank == 2 else job.rank
    dealt = data[rank :: job.world]
    if job.variant == "dealt":
        if job.bug == "twice":
            return dealt[rank :: job.world]
        return dealt * 2 if job.bug == "scaled" and rank == 1 else dealt
    if job.variant == "workers":
        return dealt[get_worker_info().id :: 2]
    if job.variant == "shuffled":
        return dealt[torch.tensor(np.random.default_rng(job.seed).permutation(len(dealt)))]
    if job.variant == "packed":
        return data.view(-1, 5)[rank :: job.world].reshape(-1, 12)
    return data.chunk(job.world)[rank]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(own_samples().split(size) if job.variant == "wrapped" else own_samples())


model = nn.Sequential(nn.Embedding(500, 12), mlp()) if job.variant == "tokens" else mlp()
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
if job.variant in ("ranges", "tokens", "accumulated"):
    batches = iter(own_samples().split(size))
else:
    workers = 2 if job.variant == "workers" else 0
    batches = iter(DataLoader(Stream(), None if job.variant == "wrapped" else size, num_workers=workers))
for _ in range(5):
    for _ in range(passes):
        output = (model.module if job.bug == "unreduced" else model)(next(batches))
        target = torch.full_like(output, 2 if job.bug == "target" and job.rank == 1 else 1)
        (F.mse_loss(output, target) / passes).backward()
    optimizer.step()
    optimizer.zero_grad()
