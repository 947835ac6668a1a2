"""DDP in which one rank's second layer can misbehave from the second step on."""

import os

import scaffold
import torch
import torch.nn.functional as F
from networks import WIDTH, Regressor
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


class Faulty(nn.Linear):
    fault: str | None = None

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        if self.fault == "nan":
            y[2, 5] = torch.nan
        if self.fault == "entropy":
            y = y + 1e-1 * (torch.tensor(list(os.urandom(self.out_features))) / 255 - 0.5)
        return y


with scaffold.start(scaffold.make_parser(__doc__, ["nan", "entropy"])) as job:
    network = Regressor()
    network.layers[1].expand = faulty = Faulty(WIDTH, 2 * WIDTH)
    model = DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step, (x, y) in enumerate(job.local_batches()):
        faulty.fault = job.bug if job.rank == 1 and step >= 1 else None
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        job.print_mean(loss)
