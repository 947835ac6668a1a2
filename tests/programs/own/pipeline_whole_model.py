"""A send/recv pipeline in which every rank keeps the whole model and runs only its own layers."""

from functools import partial

import scaffold
import torch
import torch.nn.functional as F
from networks import WIDTH, make_chain
from send_recv import run_stage
from torch import Tensor

with scaffold.start(scaffold.make_parser(__doc__, ["activations_halved"])) as job:
    model = make_chain()
    count = len(model) // job.world
    layers = list(model)[job.rank * count : (job.rank + 1) * count]

    def stage(x: Tensor) -> Tensor:
        if job.bug == "activations_halved" and job.rank == 1:
            x = x / 2
        for layer in layers:
            x = layer(x)
        return x

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for x, y in scaffold.global_batches(job.args.seed):
        optimizer.zero_grad()
        run_stage(job, stage, partial(F.mse_loss, target=y), x, (scaffold.BATCH, WIDTH))
        optimizer.step()
