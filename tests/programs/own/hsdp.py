"""Hybrid sharding: FSDP2 on a mesh of two replicas, each sharded over the remaining ranks."""

import scaffold
import torch
import torch.nn.functional as F
from networks import Regressor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

with scaffold.start(scaffold.make_parser(__doc__, ["shard_mesh_only", "data_by_shard_rank"])) as job:
    replicas = min(2, job.world)
    mesh = init_device_mesh("cpu", (replicas, job.world // replicas), mesh_dim_names=("replicate", "shard"))
    model = Regressor()
    fully_shard(model.layers[0], mesh=mesh)
    fully_shard(model.layers[1], mesh=mesh["shard"] if job.bug == "shard_mesh_only" else mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)
    mine = mesh.get_local_rank("shard") if job.bug == "data_by_shard_rank" else job.rank
    for x, y in scaffold.global_batches(job.args.seed):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x.chunk(job.world)[mine]), y.chunk(job.world)[mine])
        loss.backward()
        optimizer.step()
        job.print_mean(loss)
