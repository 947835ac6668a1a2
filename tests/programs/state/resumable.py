"""Saves in the middle of each epoch, and resumes by itself if it finds a checkpoint. Each bug leaves something out."""

import copy
import itertools
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from job import args, bug, mlp, rank, samples, step, variant, world
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

is_sharded = variant in ("sharded", "background")
net = mlp() if is_sharded else mlp(nn.BatchNorm1d(16), nn.Dropout(0.1))
average = None if is_sharded else copy.deepcopy(net).requires_grad_(False)
model = fully_shard(net) if is_sharded else nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 50 if bug == "late_schedule" else 4, 0.5)
saving = dist.new_group()  # A save in the background must not share the collectives of the training.
data = TensorDataset(*samples(144))
sampler = DistributedSampler(data)
loader = DataLoader(data, 12 if variant == "own_batch" else 24 // world, sampler=sampler, generator=torch.Generator())


def save(done):
    if is_sharded:
        weights, moments = get_state_dict(model, optimizer)
        state = {"model": weights, "optimizer": moments, "schedule": schedule.state_dict(), "done": done}
        return (dcp.async_save if variant == "background" else dcp.save)(
            state, checkpoint_id="checkpoint", process_group=saving
        )
    generators = [None] * world
    dist.all_gather_object(generators, torch.get_rng_state())
    if rank == 0:
        weights = {key: each.bfloat16() if bug == "narrow" else each for key, each in net.state_dict().items()}
        parts = {"average": average, "optimizer": optimizer, "schedule": schedule}
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save(state | {"model": weights, "generators": generators, "done": done}, "partial")
        os.rename("partial", "checkpoint")
    return None


def load():
    if is_sharded:
        weights, moments = get_state_dict(model, optimizer)
        state = {"model": weights, "optimizer": moments, "schedule": schedule.state_dict(), "done": 0}
        dcp.load(state, checkpoint_id="checkpoint")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        schedule.load_state_dict(state["schedule"])
        return state["done"]
    state = torch.load("checkpoint")
    if bug == "statistics":
        state["model"] = {key: each for key, each in state["model"].items() if "running" not in key}
    for name, part in {"model": net, "average": average, "optimizer": optimizer, "schedule": schedule}.items():
        if name != (bug or "").removeprefix("late_"):
            part.load_state_dict(state[name], **({"strict": False} if name == "model" else {}))
    if bug != "generator":
        torch.set_rng_state(state["generators"][rank % len(state["generators"])])
    return state["done"]


torch.manual_seed(10 + rank)
first = load() if os.path.exists("checkpoint") and (variant != "on_request" or args.resume) else 0
for epoch in range(first // len(loader), 3):
    sampler.set_epoch(epoch)
    skipped = max(0, first - epoch * len(loader))
    for done, (x, y) in enumerate(itertools.islice(loader, 0 if bug == "position" else skipped, None), skipped + 1):
        step(optimizer, F.mse_loss(model(x), y))
        schedule.step()
        with torch.no_grad():
            for slow, fast in zip(average.parameters(), net.parameters(), strict=True) if average else ():
                slow.lerp_(fast, 0.1)
        if variant == "best_first" and done == 1 and rank == 0:
            torch.save(net.state_dict(), "best")
        if done == 3 and variant not in ("unsaved", "saved_last"):
            running = save(epoch * len(loader) + done)
if variant == "saved_last":
    save(3 * len(loader))
dist.destroy_process_group()
