"""A send/recv pipeline of encoder layers that start as copies of one another. Activations are sequence first.

Each stage numbers its modules from 0, so neither names nor initial weights tell the layers apart.
"""

import copy
from functools import partial

import scaffold
import torch
import torch.nn.functional as F
from send_recv import run_stage
from torch import Tensor, nn

VOCABULARY, LENGTH, HIDDEN = 50, 12, 24


def make_stage(job: scaffold.Job) -> nn.Sequential:
    layer = nn.TransformerEncoderLayer(HIDDEN, 2, 32, dropout=0.0, batch_first=False)
    copies = [copy.deepcopy(layer) for _ in range(4)]
    modules = [nn.Embedding(VOCABULARY, HIDDEN), *copies, nn.Linear(HIDDEN, VOCABULARY)]
    count = len(modules) // job.world
    return nn.Sequential(*modules[job.rank * count : (job.rank + 1) * count])


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


with scaffold.start(scaffold.make_parser(__doc__, ["received_scrambled"])) as job:
    model = make_stage(job)

    def stage(x: Tensor) -> Tensor:
        if job.bug == "received_scrambled" and job.rank == 1:
            x = x.transpose(0, 1).reshape(x.shape)
        return model(x)

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for tokens, targets in scaffold.token_batches(job.args.seed, VOCABULARY, LENGTH):
        optimizer.zero_grad()
        loss_of = partial(token_loss, targets=targets.T)
        run_stage(job, stage, loss_of, tokens.T.contiguous(), (LENGTH, scaffold.BATCH, HIDDEN))
        optimizer.step()
