"""Train a small byte-level GPT on the Python language reference with DistributedDataParallel.

    torchrun --nproc-per-node 2 examples/gpt.py
    rankwise check -n 2 examples/gpt.py
    rankwise check -n 2 examples/gpt.py --bug

With --bug the loss still falls as it should, but each rank learns its own position embedding.
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

VOCABULARY = 256
CONTEXT = 64
HEADS = 4
GLOBAL_BATCH = 16


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, dim=-1))
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attention = Attention(width)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(VOCABULARY, width)
        self.position_embedding = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.token_embedding(tokens) + self.position_embedding(torch.arange(tokens.size(1)))
        return self.head(self.norm(self.blocks(x)))


def local_batch(text: Tensor, step: int) -> tuple[Tensor, Tensor]:
    """This rank's inputs and targets, out of a global batch that is the same at every world size."""
    starts = torch.randint(len(text) - CONTEXT, (GLOBAL_BATCH,), generator=torch.Generator().manual_seed(step))
    windows = text.unfold(0, CONTEXT + 1, 1)[starts.chunk(dist.get_world_size())[dist.get_rank()]].long()
    return windows[:, :-1], windows[:, 1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--width", type=int, default=128, help=f"a multiple of {HEADS}")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--bug", action="store_true", help="unfreeze the position embedding after wrapping the model")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    if GLOBAL_BATCH % dist.get_world_size():
        parser.error(f"the world size must divide the global batch of {GLOBAL_BATCH}; got {dist.get_world_size()}")
    text = torch.frombuffer(bytearray("\n".join(topics.values()).encode()), dtype=torch.uint8)

    torch.manual_seed(0)
    gpt = GPT(args.width, args.layers)
    if args.bug:
        # DDP averages only the gradients of parameters that are trainable at the moment it wraps the model.
        gpt.position_embedding.requires_grad_(False)
    model = DistributedDataParallel(gpt)
    model.requires_grad_(True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    for step in range(args.steps):
        inputs, targets = local_batch(text, step)
        loss = functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and step % 50 == 0:
            print(f"step {step:5}  loss {loss.item():.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
