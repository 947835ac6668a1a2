"""Tensor-parallel layers on plain tensors. Activations are [sequence, batch, hidden].

Every rank draws each whole weight and keeps its part, so the weights do not depend on the world size.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

Move = Callable[[Tensor], Tensor]


class Exchange(torch.autograd.Function):
    """One data movement in the forward pass and its conjugate in the backward pass."""

    @staticmethod
    def forward(ctx, x: Tensor, forward: Move, backward: Move) -> Tensor:
        ctx.move = backward
        return forward(x)

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.move(grad), None, None


def keep(x: Tensor) -> Tensor:
    return x.view_as(x)


def all_reduce(x: Tensor) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


def all_gather(x: Tensor) -> Tensor:
    parts = [x.new_empty(x.shape) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x.contiguous())
    return torch.cat(parts)


def reduce_scatter(x: Tensor) -> Tensor:
    part = x.new_empty(len(x) // dist.get_world_size(), *x.shape[1:])
    dist.reduce_scatter_tensor(part, x.contiguous())
    return part


def enter_region(x: Tensor, sequence_parallel: bool) -> Tensor:
    return Exchange.apply(x, all_gather, reduce_scatter) if sequence_parallel else Exchange.apply(x, keep, all_reduce)


def leave_region(x: Tensor, sequence_parallel: bool) -> Tensor:
    return Exchange.apply(x, reduce_scatter, all_gather) if sequence_parallel else Exchange.apply(x, all_reduce, keep)


def own_part(whole: Tensor, dim: int = 0, rank: int | None = None) -> Tensor:
    part = whole.tensor_split(dist.get_world_size(), dim)[dist.get_rank() if rank is None else rank]
    return part.clone(memory_format=torch.contiguous_format)


def draw(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns) * columns**-0.5


class ColumnLinear(nn.Module):
    """Splits the output features. A weight that fuses several matrices is split within each of its `sections`."""

    def __init__(self, inputs: int, outputs: int, sequence_parallel: bool, sections: int = 1) -> None:
        super().__init__()
        self.sequence_parallel = sequence_parallel
        self.weight = nn.Parameter(torch.cat([own_part(part) for part in draw(outputs, inputs).chunk(sections)]))
        self.bias = nn.Parameter(torch.zeros(len(self.weight)))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(enter_region(x, self.sequence_parallel), self.weight, self.bias)


class RowLinear(nn.Module):
    """Splits the input features; the bias is replicated and added after the sum."""

    def __init__(
        self, inputs: int, outputs: int, sequence_parallel: bool, part: int | None = None, reduce: bool = True
    ) -> None:
        super().__init__()
        self.sequence_parallel, self.reduce = sequence_parallel, reduce
        self.weight = nn.Parameter(own_part(draw(outputs, inputs), 1, part))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        partial = F.linear(x, self.weight)
        return (leave_region(partial, self.sequence_parallel) if self.reduce else partial) + self.bias


class VocabularyEmbedding(nn.Module):
    def __init__(self, vocabulary: int, hidden: int, sequence_parallel: bool) -> None:
        super().__init__()
        self.sequence_parallel = sequence_parallel
        self.first = int(own_part(torch.arange(vocabulary))[0])
        self.weight = nn.Parameter(own_part(torch.randn(vocabulary, hidden)))

    def forward(self, tokens: Tensor) -> Tensor:
        local = tokens - self.first
        mine = (local >= 0) & (local < len(self.weight))
        return leave_region(F.embedding(local * mine, self.weight) * mine.unsqueeze(-1), self.sequence_parallel)


def vocabulary_cross_entropy(logits: Tensor, targets: Tensor, first: int, global_sum: bool = True) -> Tensor:
    """The mean loss, from logits that hold only the classes from `first` on."""
    peak = logits.detach().amax(-1, keepdim=True)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    shifted = logits - peak
    local = targets - first
    mine = (local >= 0) & (local < logits.shape[-1])
    picked = shifted.gather(-1, (local * mine).unsqueeze(-1)).squeeze(-1) * mine
    total = shifted.exp().sum(-1)
    if global_sum:
        total = Exchange.apply(total, all_reduce, keep)
    return (total.log() - Exchange.apply(picked, all_reduce, keep)).mean()
