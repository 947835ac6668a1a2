"""What programs do around an ordinary DDP loop, often on one rank only.

summary: ranks seed differently, and call the model before DDP broadcasts it. summary_of_copy calls a copy.
average: one rank puts the model in a module that keeps its average. Its decay follows the loader's length.
early_average: every rank does so, before the broadcast.
constructor: ranks seed differently, and building the model calls its layers and their weight_norm.
progress: one rank wraps its loader in a progress bar.
--bug early_teacher: a teacher is copied from the model before the broadcast.
--bug other_decay: the average follows the weights more slowly.
"""

import copy

import torch
from start import mlp, start, step
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import tqdm


class Average(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.online = model
        self.average = copy.deepcopy(model).requires_grad_(False)

    @torch.no_grad()
    def update(self, share):
        for slow, fast in zip(self.average.parameters(), self.online.parameters(), strict=True):
            slow.lerp_(fast, share)


class Sized(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(12, 8)), nn.Tanh())
        nn.init.normal_(self.body[0].bias)
        self.head = nn.Linear(self.body(torch.zeros(1, 12)).shape[1], 3)

    def forward(self, x):
        return self.head(self.body(x))


job = start()
rows = TensorDataset(torch.randn(64, 12), torch.randn(64, 3))
job.seed_by_rank()
model = Sized() if job.variant == "constructor" else mlp()
if job.variant.startswith("summary"):
    with torch.no_grad():
        print((copy.deepcopy(model) if job.variant == "summary_of_copy" else model)(torch.zeros(1, 12)).shape)
teacher = copy.deepcopy(model) if job.bug == "early_teacher" else None
average = Average(model) if job.variant == "early_average" or (job.variant == "average" and job.rank == 0) else None
wrapped = nn.parallel.DistributedDataParallel(model) if job.world > 1 else model
if job.variant.startswith("summary"):
    teacher = (copy.deepcopy(model) if teacher is None else teacher).requires_grad_(False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = DataLoader(rows, 4, sampler=DistributedSampler(rows))
for number, (x, y) in enumerate(tqdm(loader) if job.variant == "progress" and job.rank == 0 else loader):
    target = y if teacher is None else y + teacher(x)
    step(optimizer, nn.functional.mse_loss(wrapped(x), target), job)
    if average is not None:
        average.update((0.25 if job.bug == "other_decay" else 0.5) * (1 - number / len(loader)))
