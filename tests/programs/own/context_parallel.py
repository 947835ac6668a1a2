"""Context parallelism: each rank holds a stretch of every sequence and gathers all keys and values."""

import scaffold
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron_layers import all_reduce
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

VOCABULARY, LENGTH, HIDDEN = 50, 12, 24


def own_stretch(x: Tensor) -> Tensor:
    return x.chunk(dist.get_world_size(), 1)[dist.get_rank()]


class GatherSequence(torch.autograd.Function):
    """An all-gather along dimension 1. The backward pass all-reduces a contiguous copy of the gradient."""

    @staticmethod
    def forward(ctx, x: Tensor) -> Tensor:
        parts = [x.new_empty(x.shape) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, x.contiguous())
        return torch.cat(parts, 1)

    @staticmethod
    def backward(ctx, grad: Tensor) -> Tensor:
        return own_stretch(all_reduce(grad))


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(HIDDEN, 3 * HIDDEN)
        self.out = nn.Linear(HIDDEN, HIDDEN)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        queries, keys, values = self.qkv(x).chunk(3, -1)
        keys, values = GatherSequence.apply(keys), GatherSequence.apply(values)
        visible = positions[:, None] >= torch.arange(LENGTH)
        return self.out(F.scaled_dot_product_attention(queries, keys, values, visible))


class Decoder(nn.Module):
    def __init__(self, bug: str | None) -> None:
        super().__init__()
        self.bug = bug
        self.tokens = nn.Embedding(VOCABULARY, HIDDEN)
        self.positions = nn.Embedding(LENGTH, HIDDEN)
        self.attention = Attention()
        self.head = nn.Linear(HIDDEN, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        local = torch.arange(tokens.shape[1])
        positions = local + dist.get_rank() * len(local)
        x = self.tokens(tokens) + self.positions(local if self.bug == "local_positions" else positions)
        return self.head(x + self.attention(x, local if self.bug == "local_mask" else positions))


with scaffold.start(scaffold.make_parser(__doc__, ["local_mask", "local_positions"])) as job:
    model = DistributedDataParallel(Decoder(job.bug))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for tokens, targets in scaffold.token_batches(job.args.seed, VOCABULARY, LENGTH):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(own_stretch(tokens)).flatten(0, 1), own_stretch(targets).flatten())
        loss.backward()
        optimizer.step()
        job.print_mean(loss)
