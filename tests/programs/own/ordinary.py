"""A training script as the tutorials write it: a batch size per rank, a shuffling sampler and several epochs."""

import scaffold
import torch
import torch.nn.functional as F
from networks import Regressor
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def wrap(job: scaffold.Job, network: Regressor) -> nn.Module:
    if not job.args.fsdp:
        return DistributedDataParallel(network)
    mesh = init_device_mesh("cpu", (job.world,))
    for unit in (*network.layers, network):
        fully_shard(unit, mesh=mesh)
    return network


def train(job: scaffold.Job) -> None:
    network = Regressor(job.args.dropout)
    model = wrap(job, network)
    rate = 2e-3 * (job.world if job.args.scale_rate else 1) * (job.rank + 1 if job.bug == "rate_by_rank" else 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    # Two steps an epoch on two ranks, so that three steps cross into the second epoch.
    dataset = TensorDataset(*scaffold.samples(32, job.args.seed or 0))
    sampler = DistributedSampler(dataset, rank=0 if job.bug == "sampler_rank0" else None)
    loader = DataLoader(dataset, job.args.batch_size, sampler=sampler, num_workers=job.args.workers)
    for epoch in range(job.args.epochs):
        sampler.set_epoch(epoch)
        model.train()
        for x, y in loader:
            optimizer.zero_grad()
            loss = F.mse_loss((network if job.bug == "wrapper_bypassed" else model)(x), y)
            loss.backward()
            optimizer.step()
        job.print_mean(loss)


if __name__ == "__main__":
    parser = scaffold.make_parser(__doc__, ["sampler_rank0", "wrapper_bypassed", "rate_by_rank"])
    parser.add_argument("--scale-rate", action="store_true", help="multiply the learning rate by the world size")
    parser.add_argument("--no-seed", dest="seed", action="store_const", const=None)
    parser.add_argument("--batch-size", type=int, default=8, help="per rank")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--fsdp", action="store_true", help="FSDP2 in place of DDP")
    with scaffold.start(parser) as job:
        train(job)
