"""DTensor tensor parallelism with float16 weights and SGD."""

import scaffold
import torch
import torch.nn.functional as F
from networks import Regressor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

with scaffold.start(scaffold.make_parser(__doc__, ["shard_not_loaded", "gradients_summed_again"])) as job:
    model = Regressor().half()
    if job.world > 1:
        mesh = init_device_mesh("cpu", (job.world,))
        for layer in model.layers:
            plan = {"expand": ColwiseParallel(), "contract": RowwiseParallel()}
            parallelize_module(layer, mesh, plan, src_data_rank=None)
    if job.bug == "shard_not_loaded" and job.rank == 1:
        with torch.no_grad():
            model.layers[1].expand.weight.to_local().normal_(std=0.1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, foreach=False)
    for x, y in scaffold.global_batches(job.args.seed):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x.half()).float(), y)
        loss.backward()
        if job.bug == "gradients_summed_again":
            torch.distributed.all_reduce(model.stem.weight.grad)
        optimizer.step()
        job.print_mean(loss)
