"""torch.compile around DDP."""

import scaffold
import torch
import torch.nn.functional as F
from networks import Regressor
from torch.nn.parallel import DistributedDataParallel

with scaffold.start(scaffold.make_parser(__doc__, ["inner_module_compiled"])) as job:
    wrapped = DistributedDataParallel(Regressor())
    model = torch.compile(wrapped.module if job.bug == "inner_module_compiled" else wrapped, backend="aot_eager")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y in job.local_batches():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        job.print_mean(loss)
