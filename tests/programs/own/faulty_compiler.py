"""A compiler that puts GELU's approximation in its place. Eager code is right on any number of ranks."""

import scaffold
import torch
import torch.nn.functional as F
from torch import nn


def backend(graph, inputs):
    for node in graph.graph.nodes:
        if node.target is F.gelu and (job.bug or job.args.bug == "always"):
            node.kwargs = {"approximate": "tanh"}
    graph.recompile()
    return graph.forward


with scaffold.start(scaffold.make_parser(__doc__, ["always", "on_several_ranks"])) as job:
    model = nn.Sequential(nn.Linear(scaffold.FEATURES, 24), nn.GELU(), nn.Linear(24, scaffold.TARGETS))
    compiled = torch.compile(model, backend=backend)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for x, y in job.local_batches():
        optimizer.zero_grad()
        F.mse_loss(compiled(x), y).backward()
        job.average_gradients(model.parameters())
        optimizer.step()
