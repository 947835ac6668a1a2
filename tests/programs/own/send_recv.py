"""A pipeline by hand: activations are sent to the next rank, and their gradients back."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from scaffold import Job
from torch import Tensor


def receive(shape: tuple[int, ...], source: int) -> Tensor:
    tensor = torch.empty(shape)
    dist.recv(tensor, source)
    return tensor


def run_stage(
    job: Job, stage: Callable[[Tensor], Tensor], loss_of: Callable[[Tensor], Tensor], x: Tensor, shape: tuple[int, ...]
) -> None:
    """One forward and backward pass. Only the first stage reads `x`; `shape` is that of what passes between stages."""
    if job.rank > 0:
        x = receive(shape, job.rank - 1).requires_grad_()
    output = stage(x)
    if job.rank < job.world - 1:
        dist.send(output.detach().contiguous(), job.rank + 1)
        output.backward(receive(shape, job.rank + 1))
    else:
        loss = loss_of(output)
        loss.backward()
        print(f"loss {loss.item():.6f}", flush=True)
    if job.rank > 0:
        dist.send(x.grad.contiguous(), job.rank - 1)
