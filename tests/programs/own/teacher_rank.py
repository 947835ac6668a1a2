"""The last rank only runs a frozen teacher, so it has no step after which a check could stop it."""

import scaffold
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

with scaffold.start(scaffold.make_parser(__doc__, ["loss_doubled"])) as job:
    models = nn.ModuleDict({name: nn.Linear(scaffold.FEATURES, scaffold.TARGETS) for name in ("teacher", "student")})
    models.teacher.requires_grad_(False)
    optimizer = torch.optim.SGD(models.student.parameters(), 0.1) if job.rank == 0 else None
    for x, y in [*scaffold.global_batches(0)] * 3:
        with torch.no_grad():
            target = models.teacher(x) if job.rank == job.world - 1 else torch.empty_like(y)
        dist.broadcast(target, job.world - 1)
        if optimizer:
            optimizer.zero_grad()
            (F.mse_loss(models.student(x), target) * (2 if job.bug else 1)).backward()
            optimizer.step()
