"""Each rank has some of the embedding tables, numbers them from 0, and draws them with NumPy.

equal: all tables have one size, so every rank draws the same values.
--bug unscaled: the tables' gradients are summed over the ranks, while the rest is averaged.
"""

import numpy as np
import torch
import torch.distributed.nn.functional as collectives
from start import mlp, start, step
from torch import nn

job = start()
np.random.seed(job.seed)
SIZES = [9] * 4 if job.variant == "equal" else [20, 20, 14, 9]
batches = torch.randint(9, (5, 8, len(SIZES)))
own = torch.arange(len(SIZES)).chunk(job.world)[job.rank].tolist()


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.top = mlp()
        drawn = [torch.tensor(np.random.uniform(-1, 1, (SIZES[table], 3)), dtype=torch.float32) for table in own]
        self.tables = nn.ModuleList(nn.Embedding.from_pretrained(values, freeze=False) for values in drawn)

    def forward(self, ids):
        found = torch.cat([table(ids[:, column]) for table, column in zip(self.tables, own, strict=True)], dim=1)
        return self.top(torch.cat(collectives.all_gather(found), dim=1).chunk(job.world)[job.rank])


model = Ranker()
model.top = nn.parallel.DistributedDataParallel(model.top)
for table in model.tables if job.bug != "unscaled" else ():
    table.weight.register_hook(lambda gradient: gradient / job.world)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for ids in batches:
    step(optimizer, model(ids).square().mean(), job)
