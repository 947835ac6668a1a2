"""Programs whose first three steps leave something unused. The fault lies in that."""

import scaffold
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(scaffold.FEATURES, 24), nn.GELU(), nn.Linear(24, scaffold.FEATURES))
        self.head, self.spare = nn.Linear(scaffold.FEATURES, scaffold.TARGETS), nn.Linear(2, 2)

    def forward(self, x, gate):
        return self.head(x + gate * self.block(x))


parser = scaffold.make_parser(__doc__, ["planted"])
parser.add_argument("what", choices=["gate", "warm_up", "rare_optimizer", "no_step", "constant_loss"])
with scaffold.start(parser) as job:
    what = job.args.what
    model = Gated().to(torch.bfloat16 if what == "warm_up" else torch.float32)
    head, block = list(model.head.parameters()), list(model.block.parameters())
    optimizers = [torch.optim.AdamW(part, 1e-2) for part in ([*head, *model.spare.parameters()], block)]
    x, y = scaffold.samples(60 * scaffold.BATCH, job.args.seed)
    for step, batch in enumerate(zip(x.split(scaffold.BATCH), y.split(scaffold.BATCH), strict=True)):
        output = model(job.share(batch[0]).to(head[0].dtype), float(what != "gate" or step >= 6))
        (F.mse_loss(output.float(), job.share(batch[1])) * (what != "constant_loss")).backward()
        job.average_gradients(head if job.bug and what != "warm_up" else head + block)
        if what == "warm_up":
            optimizers[1].param_groups[0]["lr"] = 0 if job.bug and job.rank == 1 else 1e-3 * (step / 30) ** 4
        for optimizer in optimizers[
            : 0 if what == "no_step" else 1 if what == "rare_optimizer" and step % 5 < 4 else 2
        ]:
            optimizer.step()
        model.zero_grad()
    dist.barrier()
