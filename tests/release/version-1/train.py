"""Recorded for one step on one rank and on two. Its gradients are summed where they should be averaged."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(3, 2, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
while True:
    model(torch.randn(4, 3).chunk(dist.get_world_size())[dist.get_rank()]).square().mean().backward()
    dist.all_reduce(model.weight.grad)
    optimizer.step()
