"""Training whose rounding errors grow fast, with a layer that is first used late, so that a check takes many steps."""

import torch
import torch.nn.functional as F
from job import batches, step
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head, self.late = nn.Linear(8, 16), nn.Linear(16, 4), nn.Linear(16, 4)

    def forward(self, x, late_share):
        hidden = torch.sin(6 * self.first(x))
        return self.head(hidden) + late_share * self.late(hidden)


model = nn.parallel.DistributedDataParallel(Model())
optimizer = torch.optim.SGD(model.parameters(), 1.0)
for number, (x, y) in enumerate(batches(40)):
    step(optimizer, F.mse_loss(model(x, float(number >= 24)), y))
