"""Compiles two functions. The stage that the argument names makes the second one wrong."""

import sys

import torch
import torch.distributed as dist
from torch import nn

STAGE = sys.argv[1]


def spoil(graph):
    for node in graph.graph.nodes:
        if node.target in (torch.tanh, torch.ops.aten.tanh.default):
            node.target = torch.ops.aten.sin.default
    graph.recompile()
    return graph


def own_backend(graph, _):
    return spoil(graph) if STAGE == "backend" else torch._dynamo.lookup_backend("aot_eager")(graph, _)


BACKEND = "inductor" if STAGE == "inductor" else own_backend


@torch.compile(backend=BACKEND)
def sound(x):
    return x * x.sigmoid()


@torch.compile(backend=BACKEND)
def spoilt(x):
    return torch.tanh(x) * (1.1 if STAGE == "dynamo" and torch.compiler.is_compiling() else 1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, x):
        return self.last(spoilt(sound(self.first(x))))


if STAGE == "aot":
    from torch._dynamo.backends import debugging

    run_graph = debugging.boxed_nop
    debugging.boxed_nop = lambda graph, inputs: run_graph(spoil(graph), inputs)
if STAGE == "inductor":
    from torch._inductor.lowering import lowerings

    lowerings[torch.ops.aten.tanh.default] = lowerings[torch.ops.aten.sin.default]
    torch._inductor.config.fx_graph_cache = False
dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(Net())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    model(torch.randn(8, 8).chunk(dist.get_world_size())[dist.get_rank()]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
