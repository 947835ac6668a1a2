"""DDP in a program that starts its own ranks with torch.multiprocessing.spawn."""

import argparse
import tempfile

import scaffold
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from networks import Regressor
from torch.nn.parallel import DistributedDataParallel

BUGS = ["loss_divided_by_world"]


def train(rank: int, args: argparse.Namespace, store: str) -> float:
    """Returns this rank's last loss."""
    dist.init_process_group("gloo", store=dist.FileStore(store, args.world), rank=rank, world_size=args.world)
    job = scaffold.Job(args, rank, args.world, args.bug if args.world > 1 else None)
    torch.manual_seed(args.seed)
    model = DistributedDataParallel(Regressor())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y in job.local_batches():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        (loss / job.world if job.bug == "loss_divided_by_world" else loss).backward()
        optimizer.step()
        job.print_mean(loss)
    dist.destroy_process_group()
    return loss.item()


if __name__ == "__main__":
    parser = scaffold.make_parser(__doc__, BUGS)
    parser.add_argument("--world", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(train, (args, f"{folder}/store"), nprocs=args.world)
