"""DDP on a model that returns its loss, with per-rank random numbers that have no effect on training."""

import scaffold
import torch
import torch.nn.functional as F
from networks import Regressor
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


class WithLoss(nn.Module):
    def __init__(self, layer_drop: float = 0.0) -> None:
        super().__init__()
        self.layer_drop = layer_drop
        self.network = Regressor()

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        # As in LayerDrop, a number is drawn even when the probability is zero.
        dropped = torch.rand([]) < self.layer_drop
        return F.mse_loss(torch.zeros_like(y) if dropped else self.network(x), y)


with scaffold.start(scaffold.make_parser(__doc__, ["gradient_sum", "rank1_loss_scaled"])) as job:
    network = WithLoss()
    torch.manual_seed(job.args.seed + 1 + job.rank)
    network(torch.randn(2, scaffold.FEATURES), torch.zeros(2, scaffold.TARGETS))  # A warm-up; its result is unused.
    model = DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for x, y in job.local_batches():
        optimizer.zero_grad()
        loss = model(x, y)
        if job.bug == "gradient_sum":
            loss = loss * job.world
        if job.bug == "rank1_loss_scaled" and job.rank == 1:
            loss = loss * 1.5
        loss.backward()
        optimizer.step()
        job.print_mean(loss)
