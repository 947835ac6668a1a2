"""DDP under float16 autocast, with a GradScaler and clipping."""

import scaffold
import torch
import torch.nn.functional as F
from networks import Regressor
from torch.nn.parallel import DistributedDataParallel

parser = scaffold.make_parser(__doc__, ["clip_before_unscale", "loss_divided_by_world"])
with scaffold.start(parser) as job:
    model = DistributedDataParallel(Regressor())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for x, y in job.local_batches():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(model(x), y)
        scaler.scale(loss / job.world if job.bug == "loss_divided_by_world" else loss).backward()
        if job.bug != "clip_before_unscale":
            scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10.0)
        scaler.step(optimizer)
        scaler.update()
        job.print_mean(loss)
