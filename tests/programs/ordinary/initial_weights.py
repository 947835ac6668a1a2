"""Initial weights that depend on the layout, and tensor parallelism whose ranks must share their inputs and masks."""

import torch
import torch.distributed as dist
from start import mlp, start, step
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_reduce
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


class Split(nn.Module):
    """Each rank draws its own part. All have the whole loss, so its gradient is divided by their number."""

    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.empty(64 // job.world, width)) for width in (12, 48))
        nn.init.normal_(self.up, std=0.3)
        if job.bug != "forgotten":
            nn.init.normal_(self.down, std=0.3 * (job.world if job.bug == "spread" else 1))

    def forward(self, x):
        total = all_reduce((x @ self.up.T).tanh() @ self.down)
        return total if job.bug == "summed_twice" else total.detach() + (total - total.detach()) / job.world


job = start()
if job.variant == "meta":
    with torch.device("meta"):
        model = mlp()
    fully_shard(model).to_empty(device="cpu")
    job.seed_by_rank() if job.bug != "one_seed" else None
    for layer in model[:1] if job.bug == "forgotten" else model[::2]:
        layer.reset_parameters()
    torch.manual_seed(7)
elif job.variant == "rotary":
    with torch.device("meta"):
        model = mlp()
        model.register_buffer("turns", torch.polar(torch.ones(3), torch.arange(3.0)), persistent=False)
    model.register_forward_hook(lambda module, _, output: (output * module.turns).real)
    for layer in model.to_empty(device="cpu")[::2]:
        layer.reset_parameters()
    model = DistributedDataParallel(model)
elif job.variant == "rebuilt":
    model = DistributedDataParallel([mlp() for _ in range(job.world)][-1])
elif job.variant == "loaded":
    source, model = mlp(), mlp()
    if job.bug != "not_loaded":
        model.load_state_dict(source.state_dict())
    model = DistributedDataParallel(model)
elif job.variant == "split":
    job.seed_by_rank()
    model = Split()
    torch.manual_seed(7)
elif job.variant == "declared":
    model = nn.Sequential(nn.LayerNorm(12), *mlp(), nn.Dropout(0.2), nn.Linear(3, 3))
    parallelize_module(model, init_device_mesh("cpu", (job.world,)), {"1": ColwiseParallel(), "3": RowwiseParallel()})
optimizer = torch.optim.SGD(model.parameters(), 0.1)
data = torch.Generator().manual_seed(job.seed + (job.rank if job.bug == "own_inputs" else 0))
if job.bug == "own_masks":
    job.seed_by_rank()
for _ in range(4):
    is_shared = job.variant in ("split", "declared")
    x = torch.randn(8, 12, generator=data) if is_shared else torch.randn(8, 12).chunk(job.world)[job.rank]
    step(optimizer, model(x).square().mean(), job)
dist.destroy_process_group()
