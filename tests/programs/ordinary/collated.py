"""Data parallelism on batches that a collate_fn pads, pairs, transposes or masks."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from start import start, step
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler


@dataclass
class Batch:
    tokens: torch.Tensor
    labels: torch.Tensor
    source: object


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(50, 16), nn.Linear(16, 16), nn.Linear(16, 3)

    def forward(self, tokens):
        hidden, is_real = self.mix(self.embed(tokens)).tanh(), (tokens != 0).unsqueeze(2)
        dim = 0 if job.variant == "time_first" else 1
        pooled = hidden.mean(dim) if job.variant == "unmasked" else (hidden * is_real).sum(dim) / is_real.sum(dim)
        return self.head(pooled - pooled.mean(0) if job.variant == "centred" else pooled)


def collate(samples):
    rows = [row for row, _ in samples] + [row.flip(0)[1:] for row, _ in samples if job.variant == "pairs"]
    side = "left" if job.variant == "left" else "right"
    tokens = pad_sequence(rows, batch_first=job.variant != "time_first", padding_side=side)
    if job.variant == "masked":
        tokens[(torch.rand(tokens.shape) < 0.3) & (tokens != 0)] = 1
    return Batch(tokens, torch.tensor([label for _, label in samples]), object())


job = start()
lengths = [6] * 96 if job.variant == "centred" else torch.randint(3, 14, (96,)).tolist()
data = [(torch.randint(2, 50, (length,)), length % 3) for length in lengths]
model = DistributedDataParallel(Classifier())
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
job.seed_by_rank()
size, passes = 8 // job.world if job.variant == "scaled" else 4, 2 // job.world if job.variant == "accumulated" else 1
workers = 2 if job.variant == "workers" else 0
loader = DataLoader(data, size, sampler=DistributedSampler(data), collate_fn=collate, num_workers=workers)
for number, batch in enumerate(loader, 1):
    scores = model(batch.tokens)
    scores = scores[: len(scores) // 2] - scores[len(scores) // 2 :] if job.variant == "pairs" else scores
    loss = F.cross_entropy(scores, batch.labels, ignore_index=0 if job.bug == "own_mean" else -100) / passes
    loss.backward() if number % passes else step(optimizer, loss, job)
