"""A classifier of token sequences, with faults in its forward pass that its logits hardly show, or not at all."""

import os

import scaffold
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

VOCABULARY, LENGTH, WIDTH = 400, 96, 32


class Embedding(nn.Embedding):
    def forward(self, tokens):
        rows = super().forward(tokens)
        return rows * (tokens != tokens[0, 0]).unsqueeze(-1) if job.bug == "rows" and job.rank == 1 else rows


class Penalty(nn.Module):
    def forward(self, hidden):
        return hidden.float().square().sum() / (scaffold.BATCH if job.bug == "penalty" else len(hidden))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.penalty = Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, WIDTH), Penalty()
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, tokens):
        rows = self.embed(tokens)
        hidden = self.mix(rows.mean(1) + 1).tanh()
        self.extra = self.penalty(hidden)
        return self.head(hidden), rows.flatten(0, 1).detach() * 2 if job.bug == "unused_output" else rows.flatten(
            0, 1
        ).detach()


parser = scaffold.make_parser(__doc__, ["rows", "penalty", "unused_output", "evaluation"])
parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
parser.add_argument("--last", choices=["raise", "crash"], help="how the program fails after its evaluation")
with scaffold.start(parser) as job:
    model = DistributedDataParallel(Classifier().to(getattr(torch, job.args.dtype)))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    batches = [job.share(tokens) for tokens, _ in scaffold.token_batches(job.args.seed, VOCABULARY, LENGTH)]
    for tokens in batches[:3]:
        optimizer.zero_grad()
        (F.cross_entropy(model(tokens)[0].float(), tokens[:, 0] % 4) + 0.01 * model.module.extra).backward()
        optimizer.step()
    with torch.no_grad():
        model(batches[3].flip(1) if job.bug == "evaluation" else batches[3])
    if job.args.last == "crash":
        os.abort()
    assert job.args.last is None
