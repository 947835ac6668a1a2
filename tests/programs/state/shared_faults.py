"""Faults that one process has too, and correct programs that look like them."""

import copy

import torch
import torch.nn.functional as F
from job import batches, bug, mlp, rank, seed, variant, world
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.gain = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Dropout(0.2)), 1.0

    def run(self, x):
        return self.inner(self.gain * x)

    def forward(self, x):
        self.gain = 1.0
        keeps_masks = bug != "new_masks"
        result = checkpoint(self.run, x, use_reentrant=variant == "reentrant", preserve_rng_state=keeps_masks)
        self.gain = 1.1 if bug == "changed_attribute" else 1.0
        return x + result


net = mlp(Block()) if variant in ("checkpoint", "reentrant") else mlp(nn.LayerNorm(16))
net = net.bfloat16() if bug == "rounded_away" else net
teacher = copy.deepcopy(net).requires_grad_(False) if variant in ("teacher", "sampler") else None
other = copy.deepcopy(teacher) if variant == "sampler" else None
model = nn.parallel.DistributedDataParallel(net)
trained = list(net.parameters())
optimizer = torch.optim.AdamW(trained[:-2] if bug == "left_out" else trained, lr=1e-3)
data = batches(8 if variant != "permuted" else 1)
for epoch in range(1 if variant != "permuted" else 4):
    if variant == "permuted":
        generator = torch.Generator().manual_seed(seed + (0 if bug == "same_seed" else epoch))
        inputs = torch.randn(48, 12, generator=torch.Generator().manual_seed(1))[
            torch.randperm(48, generator=generator)
        ]
        data = [each.chunk(world)[rank].split([8, 4], 1) for each in inputs.split(24)]
    for x, y in data:
        with torch.no_grad():
            if variant == "teacher":
                y = (y + teacher(x)) / 2
            if variant == "sampler":
                x = x + other(x.flip(1)).repeat(1, 2)
                y = y + other(x) + teacher(x)
        F.mse_loss(model(x.to(trained[0].dtype)).float(), y).backward()
        nn.utils.clip_grad_norm_(trained, 0.1)
        optimizer.step()
        if bug != "uncleared":
            net.zero_grad(set_to_none=variant != "teacher")
        if variant == "sampler" and bug != "stale_sampler":
            other.load_state_dict(net.state_dict())
