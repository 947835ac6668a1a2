"""A top-1 mixture of experts with all-to-all dispatch. Each rank numbers its own experts from 0."""

from functools import partial

import scaffold
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron_layers import Exchange
from torch import Tensor, nn

BUGS = ["experts_not_divided", "experts_averaged", "order_not_restored"]
EXPERTS, WIDTH = 4, 12


def all_to_all(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    output = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(output, rows.contiguous(), received, sent)
    return output


def dispatch(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    there = partial(all_to_all, sent=sent, received=received)
    return Exchange.apply(rows, there, partial(all_to_all, sent=received, received=sent))


class Mixture(nn.Module):
    def __init__(self, job: scaffold.Job) -> None:
        super().__init__()
        self.job = job
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        every = [nn.Sequential(nn.Linear(WIDTH, 20), nn.SiLU(), nn.Linear(20, WIDTH)) for _ in range(EXPERTS)]
        local = EXPERTS // job.world
        self.experts = nn.ModuleList(every[job.rank * local : (job.rank + 1) * local])

    def forward(self, x: Tensor) -> Tensor:
        world, local = self.job.world, len(self.experts)
        weight, choice = self.router(x).softmax(-1).max(-1)
        order = choice.argsort(stable=True)
        outgoing = choice.bincount(minlength=EXPERTS)
        incoming = all_to_all(outgoing, [local] * world, [local] * world)
        sent, received = (counts.view(world, local).sum(1).tolist() for counts in (outgoing, incoming))
        rows = dispatch(x[order], sent, received)
        owner = torch.arange(local).repeat(world).repeat_interleave(incoming)
        results = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            results[owner == index] = expert(rows[owner == index])
        results = dispatch(results, received, sent)
        if self.job.bug != "order_not_restored":
            results = results[order.argsort()]
        return results * weight.unsqueeze(-1)


class Network(nn.Module):
    def __init__(self, job: scaffold.Job) -> None:
        super().__init__()
        self.stem = nn.Linear(scaffold.FEATURES, WIDTH)
        self.moe = Mixture(job)
        self.readout = nn.Linear(WIDTH, scaffold.TARGETS)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        return self.readout(x + self.moe(x))


with scaffold.start(scaffold.make_parser(__doc__, BUGS)) as job:
    model = Network(job)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for x, y in job.local_batches():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        for name, parameter in model.named_parameters():
            if ".experts." not in name or job.bug == "experts_averaged":
                job.average_gradients([parameter])
            elif job.bug != "experts_not_divided":
                # An expert already holds the sum over every rank's loss.
                parameter.grad /= job.world
        optimizer.step()
        job.print_mean(loss)
