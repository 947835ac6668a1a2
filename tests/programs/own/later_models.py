"""A model that is first called after a step: built again from a checkpoint, an average, or another one altogether."""

import copy
import gc
import weakref

import scaffold
import torch
import torch.nn.functional as F
from torch import nn


class Attending(nn.Module):
    """The key's bias has no effect, so Adam moves it as rounding decides."""

    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(5, 8), nn.Linear(5, 8)
        self.head = nn.Linear(scaffold.FEATURES, scaffold.TARGETS)

    def forward(self, x):
        x = x.view(-1, 2, 5)
        return self.head(((self.query(x) @ self.key(x).mT).softmax(-1) @ x).flatten(1))


parser = scaffold.make_parser(__doc__, ["planted"])
parser.add_argument("what", choices=["rebuilt", "average", "second"])
with scaffold.start(parser) as job:
    model = Attending()
    average, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters(), 1e-2)
    for step, (x, y) in enumerate(job.local_batches()):
        if step == 2 and job.args.what == "average":
            with torch.no_grad():
                average(x)
        elif step == 2:
            state, first = copy.deepcopy(model.state_dict()), weakref.ref(model)
            model = Attending()
            if job.args.what == "rebuilt":
                model.load_state_dict(
                    {name: v for name, v in state.items() if not job.bug or name != "head.bias"}, False
                )
            elif job.bug:
                model.head.bias.data += job.rank
            optimizer = torch.optim.Adam(model.parameters(), 1e-2)
            gc.collect()
            assert first() is None, "the first model is still alive"
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        job.average_gradients(model.parameters())
        optimizer.step()
        for mean, p in zip(average.parameters(), model.parameters(), strict=True):
            mean.data.lerp_(p.data, 0.1 if job.bug and job.rank == 1 and job.args.what == "average" else 0.5)
