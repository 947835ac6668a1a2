"""A computation with no module, compared only where it is marked."""

import rankwise
import scaffold
import torch.distributed as dist

with scaffold.start(scaffold.make_parser(__doc__, ["not_averaged"])) as job:
    mean = job.share(scaffold.samples(16, 0)[0]).mean(0)
    dist.all_reduce(mean)
    rankwise.mark("mean", mean if job.bug else mean / job.world)
