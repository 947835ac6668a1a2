"""The model of examples/gpt2 in Python, for PyTorch's own wrappers."""

import torch
from torch import Tensor, nn
from torch.nn import functional

DROPOUT = 0.1


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_size = width // heads
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        # Each head's query, key and value lie together, so that ColwiseParallel cuts between heads.
        query, key, value = self.qkv(self.ln_1(x)).unflatten(-1, (-1, 3, self.head_size)).permute(3, 0, 2, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, dropout_p=DROPOUT, is_causal=True)
        x = x + functional.dropout(self.out(mixed.transpose(1, 2).flatten(2)), DROPOUT)
        return x + functional.dropout(self.down(functional.gelu(self.up(self.ln_2(x)), approximate="tanh")), DROPOUT)


class Embeddings(nn.Module):
    def __init__(self, wte: nn.Embedding, wpe: nn.Embedding) -> None:
        super().__init__()
        self.wte, self.wpe = wte, wpe

    def forward(self, tokens: Tensor) -> Tensor:
        return embed(self.wte, self.wpe, tokens)


def embed(wte: nn.Embedding, wpe: nn.Embedding, tokens: Tensor) -> Tensor:
    return functional.dropout(wte(tokens) + wpe(torch.arange(tokens.size(1), device=tokens.device)), DROPOUT)


class Gpt2(nn.Module):
    def __init__(self, vocabulary: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocabulary, width), nn.Embedding(1024, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.ln_f = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.wte.weight
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.loss(self.head(self.ln_f(self.blocks(embed(self.wte, self.wpe, tokens)))), tokens)

    @staticmethod
    def loss(logits: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def layers(self) -> list[nn.Module]:
        """The layers in the order of `make_pipeline` in the example."""
        return [Embeddings(self.wte, self.wpe), *self.blocks, nn.Sequential(self.ln_f, self.head)]
