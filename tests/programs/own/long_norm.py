"""Clipping of a sharded weight so large that the float32 norms of the whole and of the shards round differently."""

import scaffold
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

with scaffold.start(scaffold.make_parser(__doc__, ["bias_left_out"])) as job:
    model = nn.Sequential(nn.Linear(scaffold.FEATURES, 512), nn.Tanh(), nn.Linear(512, 8192))
    fully_shard(model, mesh=init_device_mesh("cpu", (job.world,)))
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    for x, y in job.local_batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y.argmax(1)).backward()
        norm = nn.utils.get_total_norm([p.grad for p in model.parameters() if p.dim() > 1 or not job.bug])
        nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, norm)
        optimizer.step()
