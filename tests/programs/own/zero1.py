"""Hand-written ZeRO-1: the optimizer holds one padded, flat float32 shard of the master weights."""

import scaffold
import torch
import torch.distributed as dist
import torch.nn.functional as F
from networks import Regressor
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector


def padded_vector(tensors: list[Tensor], world: int) -> Tensor:
    flat = parameters_to_vector(tensors).detach().float()
    return F.pad(flat, (0, -len(flat) % world))


@torch.no_grad()
def load_vector(flat: Tensor, parameters: list[Tensor]) -> None:
    offset = 0
    for parameter in parameters:
        parameter.copy_(flat[offset : offset + parameter.numel()].view_as(parameter))
        offset += parameter.numel()


parser = scaffold.make_parser(__doc__, ["gradient_sum", "no_all_gather"])
parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="of the model's own weights")
with scaffold.start(parser) as job:
    dtype = getattr(torch, job.args.dtype)
    model = Regressor().to(dtype)
    parameters = list(model.parameters())
    master = nn.Parameter(job.share(padded_vector(parameters, job.world)).clone())
    optimizer = torch.optim.SGD([master], lr=0.05, momentum=0.9)
    for x, y in job.local_batches():
        model.zero_grad()
        loss = F.mse_loss(model(x.to(dtype)).float(), y)
        loss.backward()
        master.grad = torch.empty_like(master)
        dist.reduce_scatter_tensor(master.grad, padded_vector([p.grad for p in parameters], job.world))
        if job.bug != "gradient_sum":
            master.grad /= job.world
        optimizer.step()
        whole = padded_vector(parameters, job.world)
        if job.bug == "no_all_gather":
            job.share(whole).copy_(master.detach())
        else:
            dist.all_gather_into_tensor(whole, master.detach())
        load_vector(whole, parameters)
        job.print_mean(loss)
