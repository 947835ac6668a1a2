"""Each rank builds only its own experts, and numbers them from 0. One seed gives all ranks the same ones.

--bug unscaled: the experts' gradients are summed over the ranks, while the rest is averaged.
"""

import torch
import torch.distributed.nn.functional as collectives
from start import mlp, start, step
from torch import nn

job = start()
batches = torch.randn(5, 8, 6)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.top = mlp()
        self.experts = nn.ModuleList(nn.Sequential(nn.LayerNorm(6), mlp(6)) for _ in range(4 // job.world))

    def forward(self, inputs):
        outputs = torch.cat([expert(inputs) for expert in self.experts], dim=1)
        return self.top(torch.cat(collectives.all_gather(outputs), dim=1).chunk(job.world)[job.rank])


model = Mixture()
model.top = nn.parallel.DistributedDataParallel(model.top)
for parameter in model.experts.parameters() if job.bug != "unscaled" else ():
    parameter.register_hook(lambda gradient: gradient / job.world)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for inputs in batches:
    step(optimizer, model(inputs).square().mean(), job)
