"""Gradients that are averaged by hand and then clipped in one of many ways. The limit is always exceeded."""

import scaffold
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

LIMIT = 0.01


def total_norm(gradients):
    return sum(gradient.double().square().sum().item() for gradient in gradients) ** 0.5


def with_torch(parameters, _):
    nn.utils.clip_grad_norm_(parameters, LIMIT)


def by_value(parameters, _):
    nn.utils.clip_grad_value_(parameters, LIMIT / 1000)


def in_place(parameters, _):
    if (norm := total_norm(p.grad for p in parameters)) > LIMIT:
        for p in parameters:
            p.grad.data *= LIMIT / norm
    print("clipped to", total_norm(p.grad for p in parameters))


def out_of_place(parameters, _):
    norm = torch.cat([p.grad.flatten() for p in parameters]).norm()
    for p in parameters:
        p.grad = (LIMIT / norm).clamp(max=1) * p.grad


def through_a_buffer(parameters, _):
    flat = torch.cat([p.grad.flatten() for p in parameters]).double()
    flat /= max(1, flat.dot(flat).sqrt().item() / LIMIT)
    for p, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        p.grad.copy_(part.view_as(p))


def by_rows(parameters, _):
    for p in parameters:
        norms = p.grad.norm(dim=-1, keepdim=True)
        p.grad.copy_(torch.where(norms < LIMIT / 100, p.grad, p.grad * (LIMIT / 100 / norms)))


def with_the_division(parameters, divisor):
    norm = torch.stack(torch._foreach_norm([p.grad for p in parameters])).norm() / divisor
    torch._foreach_mul_([p.grad for p in parameters], (LIMIT / norm).clamp(max=1) / divisor)


def in_numpy(parameters, _):
    arrays = [p.grad.numpy() for p in parameters]
    norm = sum((array**2).sum() for array in arrays) ** 0.5
    for array in arrays:
        array *= min(1, LIMIT * (1 + step) / norm)


def compiled(parameters, _):
    torch.compile(lambda: nn.utils.clip_grad_norm_(parameters, LIMIT), backend="aot_eager")()


def in_a_hook(parameters, _):
    """The hooks have done it."""


def reduce_and_clip(gradient):
    dist.all_reduce(gradient := gradient / divisor)
    return gradient * (LIMIT / 100 * (1 + step) / gradient.norm()).clamp(max=1)


STYLES = {
    style.__name__: style
    for style in (with_torch, by_value, in_place, out_of_place, through_a_buffer, by_rows, with_the_division)
} | {"in_numpy": in_numpy, "in_a_hook": in_a_hook, "compiled": compiled}
parser = scaffold.make_parser(__doc__, ["gradient_sum"])
parser.add_argument("style", choices=list(STYLES))
parser.add_argument("--no-optimizer", action="store_true")
with scaffold.start(parser) as job:
    model = nn.Sequential(nn.Linear(scaffold.FEATURES, 24), nn.Tanh(), nn.Linear(24, scaffold.TARGETS))
    parameters, divisor = list(model.parameters()), 1 if job.bug else job.world
    optimizer = None if job.args.no_optimizer else torch.optim.SGD(parameters, 0.1)
    has_hooks = job.args.style == "in_a_hook"
    for p in parameters if has_hooks else []:
        p.register_hook(reduce_and_clip)
    for step, (x, y) in enumerate(job.local_batches()):  # noqa: B007  Two styles raise their limit with it.
        model.zero_grad()
        output = model(x)
        F.mse_loss(output, y).backward()
        print("error", (output.detach() - y).abs().mean().item())
        for p in [] if has_hooks else parameters:
            dist.all_reduce(p.grad)
            p.grad /= 1 if job.args.style == "with_the_division" else divisor
        STYLES[job.args.style](parameters, divisor)
        if optimizer:
            optimizer.step()
        for p in [] if optimizer else parameters:
            p.data -= 0.1 * p.grad
