"""Averages that are a dict or a list of tensors, beside such tensors that are rightly each rank's own."""

import copy
import os

import torch
import torch.nn.functional as F
from job import batches, bug, mlp, rank, variant, world
from torch import nn
from torch.distributed.fsdp import fully_shard


class Average:
    def __init__(self, model):
        self.shadow = {name: each.detach().clone() for name, each in model.state_dict().items()}

    def update(self, model, share):
        state = model.state_dict()
        updated = {name: each.lerp(state[name], share) for name, each in self.shadow.items() if each.dim()}
        self.shadow = self.shadow if bug == "dropped" else updated


def main():
    torch.manual_seed(world) if variant == "own_seed" else None
    model = fully_shard(mlp()) if variant == "sharded" else nn.parallel.DistributedDataParallel(mlp(nn.BatchNorm1d(16)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    average, slow = Average(model), [each.detach().clone() for each in model.parameters()]
    own = [torch.zeros_like(each) for each in model.parameters()]
    done, copied = 0, copy.deepcopy(model.module) if variant == "own_seed" else nn.Identity()
    if os.path.exists("checkpoint"):
        done, weights, average.shadow, saved = torch.load("checkpoint")
        model.load_state_dict(weights)
        slow = slow if bug == "unrestored" else saved
    initial = [each.detach().clone() for each in model.parameters()]
    for number, (x, y) in enumerate(batches(8)[done:], done + 1):
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            average.update(model, 0.1 * (world if bug == "decay" else 1))
            torch._foreach_lerp_(slow, list(model.parameters()), 0.2 if bug == "one_rank" and rank == 1 else 0.5)
            torch._foreach_add_(own, float(x.sum()))
            torch._foreach_norm(torch._foreach_sub(initial, list(model.parameters())))
        if number == 4 and rank == 0 and variant != "sharded":
            torch.save((number, model.state_dict(), average.shadow, slow), "checkpoint")
            torch.save(copied.state_dict(), "copy") if variant == "own_seed" else None


main()
