"""DDP that saves `checkpoint.pt` in the current folder after every step, and resumes from it when it exists."""

from pathlib import Path

import scaffold
import torch
import torch.distributed as dist
import torch.nn.functional as F
from networks import Regressor
from torch.nn.parallel import DistributedDataParallel

CHECKPOINT = Path("checkpoint.pt")


def restore(job: scaffold.Job, network: Regressor, optimizer: torch.optim.Optimizer) -> int:
    saved = torch.load(CHECKPOINT)
    network.load_state_dict(saved["model"])
    if job.bug == "momentum_lost":
        saved["optimizer"]["state"] = {}
    optimizer.load_state_dict(saved["optimizer"])
    return saved["step"]


parser = scaffold.make_parser(__doc__, ["momentum_lost"])
parser.add_argument("--reload", action="store_true", help="read the checkpoint back after every step")
with scaffold.start(parser) as job:
    network = Regressor()
    model = DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    first = restore(job, network, optimizer) if CHECKPOINT.exists() else 0
    for step in range(first, first + scaffold.STEPS):
        x, y = map(job.share, scaffold.samples(scaffold.BATCH, 100 * job.args.seed + step))
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        if job.rank == 0:
            state = {"model": network.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}
            torch.save(state, "checkpoint.tmp")
            Path("checkpoint.tmp").replace(CHECKPOINT)
        dist.barrier()
        if job.args.reload:
            restore(job, network, optimizer)
        job.print_mean(loss)
