"""DDP on a DataLoader's batches, to which each rank adds noise from a seed of its own."""

import scaffold
import torch
import torch.nn.functional as F
from networks import Regressor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

with scaffold.start(scaffold.make_parser(__doc__)) as job:
    dataset = TensorDataset(*scaffold.samples(scaffold.STEPS * scaffold.BATCH, job.args.seed))
    loader = DataLoader(dataset, batch_size=4, sampler=DistributedSampler(dataset))
    model = DistributedDataParallel(Regressor())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    torch.manual_seed(job.args.seed + 1 + job.rank)
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.mse_loss(model(x + 0.01 * torch.randn_like(x)), y)
        loss.backward()
        optimizer.step()
        job.print_mean(loss)
