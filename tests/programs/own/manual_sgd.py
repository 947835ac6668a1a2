"""Data parallelism with no wrapper and no optimizer: gradients are averaged and applied by hand."""

import time

import scaffold
import torch
import torch.distributed as dist
import torch.nn.functional as F
from networks import Regressor
from torch import Tensor


def mean_gradient(job: scaffold.Job, gradient: Tensor, racy: bool) -> Tensor:
    if racy and job.rank == 1:
        time.sleep(0.05)  # A straggler, so that the other ranks lose the race on any machine.
    work = dist.all_reduce(gradient, async_op=True)
    if not racy:
        work.wait()
    mean = gradient / (1 if job.bug == "gradient_sum" else job.world)
    if racy:
        work.wait()
    return mean


with scaffold.start(scaffold.make_parser(__doc__, ["gradient_sum", "bias_skipped", "read_before_wait"])) as job:
    model = Regressor()
    for x, y in job.local_batches():
        model.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        for name, parameter in model.named_parameters():
            if (job.bug, name) != ("bias_skipped", "readout.bias"):
                racy = (job.bug, name) == ("read_before_wait", "readout.weight")
                parameter.grad.copy_(mean_gradient(job, parameter.grad, racy))
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.05 * parameter.grad
        job.print_mean(loss)
