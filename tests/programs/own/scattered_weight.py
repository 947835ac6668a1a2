"""A row-parallel layer whose weight rank 0 hands out. Stock Gloo mishandles the chunks when they are left strided."""

import scaffold
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn


class RowParallel(nn.Module):
    def __init__(self, whole: nn.Linear, job: scaffold.Job) -> None:
        super().__init__()
        chunks = list(whole.weight.detach().chunk(job.world, dim=1))
        shard = torch.empty(chunks[0].shape)
        if job.bug != "strided":
            chunks = [chunk.contiguous() for chunk in chunks]
        dist.scatter(shard, chunks if job.rank == 0 else None, src=0)
        self.weight, self.job = nn.Parameter(shard), job

    def forward(self, x: Tensor) -> Tensor:
        part = F.linear(x.chunk(self.job.world, dim=1)[self.job.rank], self.weight)
        total = part.detach().clone()
        dist.all_reduce(total)
        return total + (part - part.detach())


class Network(nn.Module):
    def __init__(self, job: scaffold.Job) -> None:
        super().__init__()
        self.proj = RowParallel(nn.Linear(scaffold.FEATURES, scaffold.TARGETS, bias=False), job)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(x)


with scaffold.start(scaffold.make_parser(__doc__, ["strided", "skip", "early_read"])) as job:
    model = Network(job)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step, (x, y) in enumerate(scaffold.global_batches(job.args.seed)):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        if job.bug == "early_read":
            shown = loss.detach().clone()
            work = dist.all_reduce(shown, async_op=True)
            print(shown.item())
            work.wait()
        elif not (job.bug == "skip" and job.rank == 1 and step == 1):
            job.print_mean(loss)
