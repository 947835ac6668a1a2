"""Tensor-parallel feed-forward blocks on plain bfloat16 tensors, where rounding can hide a small fault."""

import scaffold
import torch
import torch.nn.functional as F
from megatron_layers import ColumnLinear, RowLinear
from torch import Tensor, nn

VOCABULARY, LENGTH, HIDDEN = 100, 8, 64


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(HIDDEN)
        self.up = ColumnLinear(HIDDEN, 2 * HIDDEN, sequence_parallel=False)
        self.down = RowLinear(2 * HIDDEN, HIDDEN, sequence_parallel=False)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


with scaffold.start(scaffold.make_parser(__doc__, ["gradient_rows_zeroed"])) as job:
    model = nn.Sequential(nn.Embedding(VOCABULARY, HIDDEN), Block(), Block(), nn.Linear(HIDDEN, VOCABULARY)).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for tokens, targets in scaffold.token_batches(job.args.seed, VOCABULARY, LENGTH):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens).float().flatten(0, 1), targets.flatten())
        loss.backward()
        if job.bug == "gradient_rows_zeroed" and job.rank == 1:
            model[1].up.weight.grad[-2:] = 0
        optimizer.step()
        job.print_mean(loss)
