"""Batch inference with no backward pass: each rank scores its share of the rows."""

import scaffold
import torch
import torch.nn.functional as F
from networks import Regressor

with scaffold.start(scaffold.make_parser(__doc__, ["epsilon_on_rank1"])) as job:
    model = Regressor(dropout=0.1).eval()
    if job.bug == "epsilon_on_rank1" and job.rank == 1:
        model.layers[1].norm.eps = 1e-2
    with torch.inference_mode():
        for x, y in job.local_batches():
            job.print_mean(F.mse_loss(model(x), y))
