"""Data parallelism in which each rank draws random numbers of its own: for its data, in its model or in its loss."""

import numpy as np
import torch
import torch.nn.functional as F
from start import mlp, start, step
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(12, 8), mlp(4, 12)

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, 1)
        decoded = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        return F.mse_loss(decoded, x) + (mean.square() + log_variance.exp() - log_variance).mean()


class Recomputed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(12, 24), nn.BatchNorm1d(24), nn.Dropout(0.3), nn.Tanh())
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(24, 24), nn.Dropout(0.02)) for _ in range(3))
        self.head = nn.Linear(24, 12)

    def forward(self, x):
        for block in (self.body, *self.blocks):
            x = checkpoint(block, x, use_reentrant=False)
        return self.head(x)


class TwoViews(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.head = nn.Linear(12, 24), nn.BatchNorm1d(24), nn.Linear(24, 12)

    def forward(self, views):
        hidden = self.norm(self.first(torch.cat(views)))
        return self.head(hidden + hidden.tanh() * (torch.rand(len(hidden), 1) < 0.5))


def trained(model):
    model = fully_shard(model) if job.variant == "sharded" else DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    torch.manual_seed(5) if job.bug == "one_seed" else job.seed_by_rank()
    return model, optimizer


def loader(size=4):
    return DataLoader(data, size, sampler=DistributedSampler(data))


job = start()
data = TensorDataset(torch.randn(96, 12))
if job.variant in ("autoencoder", "sharded"):
    model, optimizer = trained(Autoencoder())
    for (x,) in loader():
        step(optimizer, model(x), job)
elif job.variant == "denoiser":
    model, optimizer = trained(mlp(12, 12))
    for (x,) in loader(12 // job.world):
        time, noise = torch.rand(len(x), 1), torch.randn_like(x)
        step(optimizer, F.mse_loss(model(x.lerp(noise, time)), noise), job)
        with torch.no_grad():
            model(next(iter(DataLoader(data, 8)))[0])
elif job.variant in ("summary", "summary_with_gradients"):
    np.random.seed(job.rank)
    torch.manual_seed(np.random.randint(1000) + job.seed)
    model = mlp(12, 12)
    if job.rank == 0:
        with torch.set_grad_enabled(job.variant != "summary"):
            model(torch.zeros(1, 12))
    model, optimizer = trained(model)
    for (x,) in loader():
        noise = torch.randn_like(x)
        target = x if job.bug == "target" and job.rank == 1 else noise
        step(optimizer, F.mse_loss(model(x + noise), target), job)
elif job.variant == "views":
    model, optimizer = trained(TwoViews())
    for (x,) in loader():
        step(optimizer, F.mse_loss(*model([x, x.sin()]).chunk(2)), job)
elif job.variant == "idle_numpy":
    model, optimizer = trained(mlp(12, 12))
    for (x,) in loader():
        step(optimizer, F.mse_loss(model(x.flip(0) if np.random.rand() > 1 else x), x), job)
elif job.variant == "teacher":
    teacher = nn.Sequential(nn.Linear(12, 24), nn.BatchNorm1d(24), nn.Linear(24, 12)).eval()
    model, optimizer = trained(nn.Sequential(nn.Linear(12, 24), nn.BatchNorm1d(24), nn.Linear(24, 12)))
    for (x,) in loader(8):
        step(optimizer, F.mse_loss(model(x), teacher(x).detach() + x), job)
        teacher.load_state_dict(model.module.state_dict())
elif job.variant in ("strided", "recomputed"):
    model, optimizer = trained(
        Recomputed() if job.variant == "recomputed" else nn.Sequential(mlp(12, 12), nn.Dropout())
    )
    for batch in data.tensors[0].split(12):
        x = batch[job.rank :: job.world]
        step(optimizer, F.mse_loss(model(x), x), job)
elif job.variant == "batches":
    model, optimizer = trained(mlp())
    for _ in range(5):
        x, y = torch.randn(8, 12), torch.randint(3, (8,))
        step(optimizer, F.cross_entropy(model(x), y), job)
elif job.variant == "time_first":
    model, optimizer = trained(nn.GRU(12, 3))
    for _ in range(5):
        step(optimizer, model(torch.randn(5, 4, 12))[0].square().mean(), job)
elif job.variant in ("windows", "numpy"):
    model, optimizer = trained(nn.Sequential(nn.Linear(12, 24), nn.Dropout(0.1), nn.Linear(24, 12)))
    numbers, passes = np.random.default_rng(job.rank), 4 // job.world

    def draw():
        rows = torch.randint(96, (4,)) if job.variant == "windows" else numbers.integers(96, size=4)
        return data.tensors[0][rows]

    x = draw()
    with torch.no_grad():
        for _ in range(5 if job.rank == 0 and job.bug != "one_seed" else 0):
            model.module.eval()(draw())
    model.train()
    for _ in range(5):
        for turn in range(passes):
            model.require_backward_grad_sync = turn == passes - 1 and job.bug != "unreduced"
            loss = F.mse_loss(model(x), x) / passes
            x = draw()
            (loss * job.world if job.bug == "summed" else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
elif job.variant == "adversarial":
    generator = nn.Sequential(nn.Linear(6, 24), nn.BatchNorm1d(24), nn.Tanh(), nn.Linear(24, 12))
    critic, critic_optimizer = trained(mlp(12, 1))
    torch.manual_seed(0)
    generator, generator_optimizer = trained(generator)
    for (x,) in loader(8):
        fake = generator(torch.randn(len(x), 6))
        critic_optimizer.zero_grad()
        step(critic_optimizer, F.softplus(critic(torch.cat([x, fake.detach()]))).mean(), job)
        step(generator_optimizer, F.softplus(-critic(fake)).mean(), job)
elif job.variant == "evaluated":
    model, optimizer = trained(nn.Sequential(nn.Linear(12, 24), nn.BatchNorm1d(24), nn.Tanh(), nn.Linear(24, 12)))
    for (x,) in loader(8):
        step(optimizer, F.mse_loss(model.train()(x), x), job)
        with torch.no_grad():
            model.module.eval()(data.tensors[0][:8])
