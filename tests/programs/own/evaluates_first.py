"""An evaluation of many batches before training, which happens in code that the script's own text does not show."""

import scaffold
import torch
import torch.nn.functional as F
from networks import Regressor
from torch.nn.parallel import DistributedDataParallel

with scaffold.start(scaffold.make_parser(__doc__, ["loss_divided"])) as job:
    model = DistributedDataParallel(Regressor())
    with torch.no_grad():
        for x, _ in list(job.local_batches()) * 5:
            model(x)
    for x, y in job.local_batches():
        loss = F.mse_loss(model(x), y) / (job.world if job.bug else 1)
        getattr(loss, "back" + "ward")()
        with torch.no_grad():
            for p in model.parameters():
                p -= 0.05 * p.grad
        model.zero_grad()
