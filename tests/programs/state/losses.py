"""Faults in a loss, outside or inside the model, and one between two layers of the backward pass."""

import torch
import torch.distributed.nn
import torch.nn.functional as F
from job import bug, rank, step, summed, variant, world
from torch import nn


class Passed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.roll(1, -1) if bug == "backward_kernel" and rank == 1 else gradient


def token_loss(logits, labels):
    weights = torch.linspace(1, 3, 11) if variant == "class_weights" else torch.ones(11)
    total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), weights, reduction="sum")
    count = weights[labels[labels >= 0]].sum()
    mean_count = count if variant == "own_means" else summed(count) / world
    loss = total / {"own_count": count, "partly_own_count": (count * mean_count).sqrt()}.get(bug, mean_count)
    return loss * {"undivided": 1 / world, "one_rank": 1 + (rank == 1)}.get(bug, 1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(11, 16), nn.Linear(16, 16), nn.Linear(16, 11)

    def forward(self, tokens, labels=None):
        scores = self.mix(self.embed(tokens))
        logits = self.head(Passed.apply(scores).tanh())
        if variant == "balanced":
            return logits, scores
        return logits if labels is None else token_loss(logits, labels)


model = nn.parallel.DistributedDataParallel(Model())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
lengths = torch.tensor([3, 4, 5, 6, 7, 8, 9, 9])
for tokens, labels in torch.randint(11, (4, 2, 8, 9)):
    labels = labels.masked_fill(torch.arange(9) >= lengths[:, None], -100)
    tokens, labels = tokens.chunk(world)[rank], labels.chunk(world)[rank]
    if bug == "shifted" and rank == 1:
        labels = labels.roll(1, 1)
    if bug == "own_rate" and rank == 1 and optimizer.state:
        optimizer.param_groups[0]["lr"] /= 2
    if variant == "balanced":
        logits, scores = model(tokens)
        load = (scores > 0).float().mean((0, 1))
        load = load if bug == "own_load" else summed(load) / world
        step(optimizer, token_loss(logits, labels) + (load * scores.sigmoid()).mean())
        continue
    step(optimizer, model(tokens, labels) if variant == "inside" else token_loss(model(tokens), labels))
