"""A gated decoder with hand-written tensor and sequence parallelism, and a vocabulary that splits unevenly."""

import scaffold
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron_layers import ColumnLinear, RowLinear, VocabularyEmbedding, vocabulary_cross_entropy
from torch import Tensor, nn

BUGS = [
    "rank0_columns",
    "missing_all_reduce",
    "gate_up_contiguous",
    "vocabulary_offset",
    "local_softmax",
    "row_bias_unreduced",
]
VOCABULARY, LENGTH, HIDDEN, HEAD, INNER = 37, 12, 32, 8, 40


class Layer(nn.Module):
    def __init__(self, index: int, split: bool, bug: str | None) -> None:
        super().__init__()
        self.attn_norm = nn.RMSNorm(HIDDEN, eps=1e-5)
        self.qkv = ColumnLinear(HIDDEN, 3 * HIDDEN, split)
        self.attn_out = RowLinear(HIDDEN, HIDDEN, split, part=0 if (bug, index) == ("rank0_columns", 1) else None)
        self.mlp_norm = nn.RMSNorm(HIDDEN, eps=1e-5)
        self.gate_up = ColumnLinear(HIDDEN, 2 * INNER, split, sections=1 if bug == "gate_up_contiguous" else 2)
        self.down = RowLinear(INNER, HIDDEN, split, reduce=(bug, index) != ("missing_all_reduce", 0))

    def forward(self, x: Tensor) -> Tensor:
        # The fused rows run q, k, v for head 0, then q, k, v for head 1, and so on.
        q, k, v = self.qkv(self.attn_norm(x)).unflatten(-1, (-1, 3, HEAD)).permute(3, 1, 2, 0, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attn_out(mixed.permute(2, 0, 1, 3).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Decoder(nn.Module):
    def __init__(self, split: bool, bug: str | None) -> None:
        super().__init__()
        self.embed = VocabularyEmbedding(VOCABULARY, HIDDEN, split)
        self.layers = nn.ModuleList(Layer(index, split, bug) for index in range(2))
        self.final_norm = nn.RMSNorm(HIDDEN, eps=1e-5)
        self.lm_head = ColumnLinear(HIDDEN, VOCABULARY, split)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.lm_head(self.final_norm(x))


def sum_replicated_gradients(model: Decoder, bug: str | None) -> None:
    """Under sequence parallelism, a replicated parameter has seen only this rank's positions."""
    for module in model.modules():
        if isinstance(module, nn.RMSNorm):
            dist.all_reduce(module.weight.grad)
        if isinstance(module, RowLinear) and bug != "row_bias_unreduced":
            dist.all_reduce(module.bias.grad)


parser = scaffold.make_parser(__doc__, BUGS)
parser.add_argument("--sequence-parallel", action="store_true")
with scaffold.start(parser) as job:
    model = Decoder(job.args.sequence_parallel, job.bug)
    first_class = model.embed.first
    if job.bug == "vocabulary_offset":
        model.embed.first = job.rank * (VOCABULARY // job.world)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    for tokens, targets in scaffold.token_batches(job.args.seed, VOCABULARY, LENGTH):
        optimizer.zero_grad()
        logits = model(tokens.T.contiguous())
        loss = vocabulary_cross_entropy(logits, targets.T, first_class, global_sum=job.bug != "local_softmax")
        loss.backward()
        if job.args.sequence_parallel:
            sum_replicated_gradients(model, job.bug)
        optimizer.step()
        job.print_mean(loss)
