"""Batches that are no single tensor, and a model whose ranks exchange samples."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from start import mlp, start, step
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler


class Graphs:
    def __init__(self, samples):
        self.nodes = torch.cat(samples)
        self.graph = torch.cat([torch.full((len(nodes),), number) for number, nodes in enumerate(samples)])
        self.count = len(samples)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.head = nn.Linear(12, 12), nn.BatchNorm1d(12), mlp()

    def forward(self, batch):
        if job.variant == "graphs":
            hidden = self.norm(self.first(batch.nodes))
            return self.head(hidden.new_zeros(batch.count, 12).index_add(0, batch.graph, hidden))
        if job.variant == "lists":
            return self.head(self.first(torch.stack([rows.mean(0) for rows in batch])))
        everyone = [torch.empty_like(batch) for _ in range(job.world)]
        dist.all_gather(everyone, batch)
        return self.head(self.norm(self.first(torch.cat(everyone)[job.rank :: job.world])))


class Blocks:
    """A sampler of the program's own, which deals out shuffled batches."""

    sampler = SequentialSampler(range(96))  # Wrappers keep the sampler of the whole dataset under this name.

    def __len__(self):
        return 24 // job.world

    def __iter__(self):
        order = torch.randperm(24, generator=torch.Generator().manual_seed(job.rank if job.bug == "own_order" else 0))
        return iter(torch.arange(96).view(24, 4)[order[job.rank :: job.world]].tolist())


job = start()
data = [torch.randn(int(rows), 12) for rows in torch.randint(3, 9, (96,))]
model = DistributedDataParallel(Network(), find_unused_parameters=job.variant == "lists")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
collate = {"graphs": Graphs, "lists": list}.get(job.variant, lambda samples: torch.stack([rows[0] for rows in samples]))
sampling = (
    {"batch_sampler": Blocks()} if job.variant == "lists" else {"batch_size": 4, "sampler": DistributedSampler(data)}
)
for batch in DataLoader(data, collate_fn=collate, **sampling):
    step(optimizer, F.softplus(model(batch)).mean(), job)
