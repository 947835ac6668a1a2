"""One step of ZeRO-1 by whole parameters: each rank updates those that it owns and broadcasts them.

No later forward pass shows what the step left in the weights.
"""

import scaffold
import torch
import torch.distributed as dist
import torch.nn.functional as F
from networks import Regressor
from torch.nn.parallel import DistributedDataParallel

with scaffold.start(scaffold.make_parser(__doc__, ["no_broadcast"])) as job:
    model = DistributedDataParallel(Regressor())
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters[job.rank :: job.world], lr=1e-3)
    x, y = next(job.local_batches())
    loss = F.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    if job.bug != "no_broadcast":
        for index, parameter in enumerate(parameters):
            dist.broadcast(parameter.detach(), index % job.world)
    job.print_mean(loss)
