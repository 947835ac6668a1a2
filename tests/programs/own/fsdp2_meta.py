"""FSDP2 on a model built on the meta device. Each rank initialises its own shards, so the weights vary with N."""

import scaffold
import torch
import torch.nn.functional as F
from networks import Regressor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

with scaffold.start(scaffold.make_parser(__doc__, ["loss_divided_by_world"])) as job:
    mesh = init_device_mesh("cpu", (job.world,))
    with torch.device("meta"):
        model = Regressor()
    for unit in (*model.layers, model):
        fully_shard(unit, mesh=mesh)
    model.to_empty(device="cpu")
    torch.manual_seed(job.args.seed + 100 * job.rank)
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y in job.local_batches():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        (loss / job.world if job.bug == "loss_divided_by_world" else loss).backward()
        optimizer.step()
        job.print_mean(loss)
