"""DDP with loss weights that no module computes; `--mark` makes them a point of comparison."""

import scaffold
import torch
import torch.distributed as dist
from networks import Regressor
from torch.nn.parallel import DistributedDataParallel

parser = scaffold.make_parser(__doc__, ["local_statistics", "statistics_summed"])
parser.add_argument("--mark", action="store_true")
with scaffold.start(parser) as job:
    if job.args.mark:
        import rankwise
    model = DistributedDataParallel(Regressor())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y in job.local_batches():
        optimizer.zero_grad()
        prediction = model(x)
        power = y.square().mean(0)
        if job.bug != "local_statistics":
            dist.all_reduce(power)
            power /= 1 if job.bug == "statistics_summed" else job.world
        if job.args.mark:
            rankwise.mark("target_power", power)
        loss = ((prediction - y).square() / power).mean()
        loss.backward()
        optimizer.step()
        job.print_mean(loss)
