"""A pipeline in which each rank keeps the whole model's structure, with nn.Identity for the other stage's layers."""

from functools import partial

import scaffold
import torch
import torch.nn.functional as F
from networks import WIDTH, make_chain
from send_recv import run_stage
from torch import nn

with scaffold.start(scaffold.make_parser(__doc__, ["layer_halved"])) as job:
    model = make_chain()
    count = len(model) // job.world
    for index in range(len(model)):
        if index // count != job.rank:
            model[index] = nn.Identity()
    if job.bug and job.rank == 1:
        model[count].register_forward_hook(lambda module, inputs, output: output / 2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for x, y in scaffold.global_batches(job.args.seed):
        optimizer.zero_grad()
        run_stage(job, model, partial(F.mse_loss, target=y), x, (scaffold.BATCH, WIDTH))
        optimizer.step()
