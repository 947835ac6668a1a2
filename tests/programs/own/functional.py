"""Gradients from torch.func or autograd.grad. The fault is that they are not reduced."""

import scaffold
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import func, nn

parser = scaffold.make_parser(__doc__, ["unreduced"])
parser.add_argument("way", choices=["grad", "per_sample", "jacobian", "autograd"])
parser.add_argument("--optimizer", action="store_true")
with scaffold.start(parser) as job:
    model = nn.Sequential(nn.Linear(scaffold.FEATURES, 24), nn.Tanh(), nn.Linear(24, scaffold.TARGETS))
    weights = {name: p.detach() for name, p in model.named_parameters()}
    optimizer = torch.optim.Adam(model.parameters(), 1e-2) if job.args.optimizer else None

    def loss_of(weights, x, y):
        return F.mse_loss(func.functional_call(model, weights, x), y)

    for x, y in job.local_batches():
        if job.args.way == "per_sample":
            gradients = [each.mean(0) for each in func.vmap(func.grad(loss_of), (None, 0, 0))(weights, x, y).values()]
        elif job.args.way == "autograd":
            gradients = torch.autograd.grad(F.mse_loss(model(x), y), list(model.parameters()))
        else:
            gradients = (func.grad if job.args.way == "grad" else func.jacrev)(loss_of)(weights, x, y).values()
        for (name, p), gradient in zip(model.named_parameters(), gradients, strict=True):
            if not job.bug:
                gradient = gradient.contiguous() / job.world
                dist.all_reduce(gradient)
            if optimizer:
                p.grad = gradient
            elif job.args.way == "autograd":
                p.data -= 0.1 * gradient
            else:
                weights[name] = weights[name] - 0.1 * gradient
        if optimizer:
            optimizer.step()
