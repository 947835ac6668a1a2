"""FSDP2 with float16 compute, float32 master weights and SGD."""

import scaffold
import torch
import torch.nn.functional as F
from networks import Regressor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

with scaffold.start(scaffold.make_parser(__doc__, ["loss_divided_by_world", "same_data"])) as job:
    mesh = init_device_mesh("cpu", (job.world,))
    policy = MixedPrecisionPolicy(param_dtype=torch.float16, reduce_dtype=torch.float32)
    model = Regressor()
    for unit in (*model.layers, model):
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    mine = 0 if job.bug == "same_data" else job.rank
    for x, y in scaffold.global_batches(job.args.seed):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x.chunk(job.world)[mine]).float(), y.chunk(job.world)[mine])
        (loss / job.world if job.bug == "loss_divided_by_world" else loss).backward()
        optimizer.step()
        job.print_mean(loss)
