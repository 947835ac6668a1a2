"""Epochs with a short last batch, an evaluation after each, logged numbers, and saved files."""

import time

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from job import bug, mlp, rank, samples, step, summed, variant, world
from safetensors.torch import save_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

net = mlp(nn.BatchNorm1d(16)) if variant.endswith("batch_norm") else mlp()
model = fully_shard(net) if variant in ("sharded", "own_files") else nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.02 if variant == "global_batch" else 0.01 * world)
if variant == "zero":
    optimizer = ZeroRedundancyOptimizer(net.parameters(), torch.optim.AdamW, lr=0.02)
x, y = samples(124)
train = TensorDataset(x[:101], y[:101])
held_out = TensorDataset(*(each[101 : 124 if bug == "padded_evaluation" else 121] for each in (x, y)))
sampler = DistributedSampler(train)
loader = DataLoader(train, 24 // world if variant == "global_batch" else 12, sampler=sampler)
for epoch in range(40 if variant == "long" else 3):
    if bug != "no_set_epoch":
        sampler.set_epoch(epoch)
    model.train()
    losses = torch.zeros(())
    for number, (inputs, targets) in enumerate(loader):
        began = time.perf_counter()
        loss = F.mse_loss(model(inputs), targets)
        is_late = epoch == (39 if variant == "long" else 2) and number == len(loader) - 1
        step(optimizer, loss * (1.01 if bug == "late" and is_late and rank == 1 else 1))
        total, seconds = summed(loss), summed(torch.tensor(time.perf_counter() - began))
        losses += total / world
        if rank == 0:
            print(f"own loss {loss.item():.5f}, {seconds.item():.2f} s")
            print(f"loss {total.item() / (1 if bug == 'undivided' else world):.5f}")
    print(f"epoch {losses / len(loader):.5f}")
    for statistic in net.buffers() if variant == "averaged_batch_norm" else ():
        statistic.copy_(summed(statistic) / world)
    for total in (losses.item(), len(loader) * optimizer.param_groups[0]["lr"], seconds.item()):
        count, total = summed(torch.tensor([len(loader), total], dtype=torch.float64)).tolist()
        print("mean", total / count)
    model.eval()
    sums, results = torch.zeros(2), []
    with torch.no_grad():
        for inputs, targets in DataLoader(held_out, 4, sampler=DistributedSampler(held_out, shuffle=False)):
            results.append(model(inputs))
            sums += torch.stack([F.mse_loss(results[-1], targets, reduction="sum"), torch.tensor(len(inputs))])
    dist.all_reduce(sums)
    print(f"evaluation {sums[0] / sums[1]:.5f}")

    if variant == "zero" and (epoch == 0 or bug != "consolidated_once" or world == 1):
        optimizer.consolidate_state_dict()
    if variant == "own_files":
        net.reshard()
        if rank < 2 or bug != "two_files":
            torch.save(net.state_dict(), f"model-{rank}.pt")
    elif variant == "sharded":
        net.reshard()
        whole = {
            key: each.to_local() if bug == "own_shard" else each.full_tensor() for key, each in net.state_dict().items()
        }
        if rank == 0:
            save_file(whole, f"model-{time.time()}.safetensors")
    elif rank == 0:
        weights = {
            key: each * 0.5 if bug == "halved" and world > 1 else each for key, each in model.state_dict().items()
        }
        state = {"model": weights, "optimizer": optimizer.state_dict(), "loss": loss.detach()}
        torch.save(state | {"generator": torch.get_rng_state()}, "last.pt")

gathered = [torch.empty_like(torch.cat(results)) for _ in range(world)]
dist.all_gather(gathered, torch.cat(results))
if rank == 0:
    in_order = torch.cat(gathered) if bug == "rank_by_rank" else torch.stack(gathered, 1).flatten(0, 1)
    np.save("predictions.npy", in_order if variant == "plain" else in_order.numpy(), False)
dist.destroy_process_group()
