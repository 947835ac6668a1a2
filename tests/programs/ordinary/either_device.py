"""Takes a GPU if PyTorch says that there is one, and draws its noise there."""

import torch
from start import mlp, start, step
from torch.nn.parallel import DistributedDataParallel

job = start()
device = "cuda" if torch.cuda.is_available() else "cpu"
model = DistributedDataParallel(mlp().to(device))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
batches = torch.randn(4, 8, 12)
job.seed_by_rank()
for batch in batches:
    x = batch.chunk(job.world)[job.rank].to(device)
    step(optimizer, (model(x) - torch.randn(len(x), 3, device=device)).square().mean(), job)
