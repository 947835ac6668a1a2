"""Activation checkpointing under DDP; the one-process run keeps its activations."""

import scaffold
import torch
import torch.nn.functional as F
from networks import Regressor
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint


class Annealed(Regressor):
    """Each layer's input is multiplied by a gain that grows after every step."""

    def __init__(self, job: scaffold.Job) -> None:
        super().__init__()
        self.job, self.gain = job, 0.5

    def run_layer(self, layer: torch.nn.Module, x: Tensor) -> Tensor:
        return layer(x * self.gain)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for layer in self.layers:
            if self.job.world > 1:
                x = checkpoint(self.run_layer, layer, x, use_reentrant=self.job.args.reentrant)
            else:
                x = self.run_layer(layer, x)
        return self.readout(x)


parser = scaffold.make_parser(__doc__, ["gain_changed_before_backward"])
parser.add_argument("--reentrant", action="store_true")
with scaffold.start(parser) as job:
    network = Annealed(job)
    model = DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y in job.local_batches():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        next_gain = network.gain + 0.1
        if job.bug == "gain_changed_before_backward":
            network.gain = next_gain
        loss.backward()
        optimizer.step()
        network.gain = next_gain
        job.print_mean(loss)
