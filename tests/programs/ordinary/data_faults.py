"""Ways to give each rank its data, each with a fault that joining the ranks' batches would hide."""

import torch
import torch.nn.functional as F
from start import mlp, start, step
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    get_worker_info,
    random_split,
)


class Stream(IterableDataset):
    def __iter__(self):
        worker = 0 if job.bug else get_worker_info().id
        return zip(x[job.rank :: job.world][worker::2], y[job.rank :: job.world][worker::2], strict=True)


class Unsplit(IterableDataset):
    def __iter__(self):
        return zip(x, y, strict=True)


class Crops:
    """Forked workers begin with copies of its generator."""

    generator = None

    def __len__(self):
        return 64

    def __getitem__(self, _):
        self.generator = self.generator or torch.Generator().manual_seed(job.rank if job.bug else torch.initial_seed())
        return whole[int(torch.randint(len(x), (), generator=self.generator))]


def sharded(data, **options):
    return DataLoader(data, 8, sampler=DistributedSampler(data, **options))


def mean_of_all(inputs):
    mean = inputs.mean(0)
    torch.distributed.all_reduce(mean)
    return mean if job.bug else mean / job.world


job = start()
x = torch.randn(601, 12)
y = x[:, :3].argmax(1)
model = DistributedDataParallel(mlp())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
job.seed_by_rank()
whole = TensorDataset(x, y)
if job.variant == "split":
    batches = sharded(random_split(whole, [500, 101], None if job.bug else torch.Generator().manual_seed(0))[0])
elif job.variant == "accelerate":
    from accelerate import Accelerator

    part = random_split(whole, [500, 101], None if job.bug else torch.Generator().manual_seed(0))[0]
    batches = Accelerator(cpu=True).prepare(DataLoader(part, 8, shuffle=True))
elif job.variant == "dispatched":
    from accelerate import Accelerator

    batches = Accelerator(cpu=True).prepare(DataLoader(Unsplit(), 8))
elif job.variant == "shuffled":
    order = torch.randperm(601, generator=None if job.bug else torch.Generator().manual_seed(0))
    batches = sharded([whole[index] for index in order], shuffle=False)
elif job.variant == "sampler":
    batches = DataLoader(whole, 8, shuffle=True) if job.bug else sharded(whole)
elif job.variant == "labels":
    labels = y[:600].chunk(job.world)[job.rank] if job.bug else y[job.rank : 600 : job.world]
    batches = DataLoader(TensorDataset(x[job.rank : 600 : job.world], labels), 8)
elif job.variant == "labelled_shards":
    labels = y[:64].chunk(job.world)[job.rank] if job.bug else y[job.rank : 64 : job.world]
    batches = DataLoader(TensorDataset(x[job.rank : 64 : job.world], labels), 16 // job.world, shuffle=True)
elif job.variant == "crops":
    batches = DataLoader(Crops(), 8, num_workers=2)
elif job.variant == "twice":
    batches = sharded(TensorDataset(*whole[job.rank :: job.world]) if job.bug else whole)
elif job.variant == "workers":
    batches = DataLoader(Stream(), 8, num_workers=2)
elif job.variant == "restarted":
    loader = sharded(whole)
    batches = (next(iter(loader)) for _ in range(5)) if job.bug else loader
elif job.variant == "position":
    starts = [8 * (job.rank + number * (1 if job.bug else job.world)) for number in range(5)]
    batches = [whole[begin : begin + 8] for begin in starts]
elif job.variant == "own_dataset":
    batches = DataLoader(TensorDataset(torch.randn(64, 12), torch.randint(3, (64,))), 8, shuffle=True)
elif job.variant == "blocks":
    batches = DataLoader(
        TensorDataset(x[:600].chunk(job.world)[job.rank], y[:600].chunk(job.world)[job.rank]), 16 // job.world
    )
elif job.variant == "transformed":
    torch.manual_seed(0)
    batches = sharded(TensorDataset(x * (2 if job.bug and job.rank == 1 else 1), y))
elif job.variant == "normalised":
    batches = ((inputs - mean_of_all(inputs), targets) for inputs, targets in sharded(whole))
elif job.variant == "duplicates":
    batches = sharded([whole[index % 37] for index in range(222)])
for inputs, targets in batches:
    step(optimizer, F.cross_entropy(model(inputs), targets), job)
