"""A generator and a critic, each under DDP with its own optimizer. Noise is drawn for the global batch."""

from collections import OrderedDict

import scaffold
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

LATENT = 6

with scaffold.start(scaffold.make_parser(__doc__, ["generator_unwrapped", "critic_rate", "same_noise"])) as job:
    generator = nn.Sequential(
        OrderedDict(lift=nn.Linear(LATENT, 20), act=nn.Tanh(), emit=nn.Linear(20, scaffold.FEATURES))
    )
    critic = nn.Sequential(OrderedDict(sense=nn.Linear(scaffold.FEATURES, 14), act=nn.SiLU(), score=nn.Linear(14, 1)))
    if job.bug != "generator_unwrapped":
        generator = DistributedDataParallel(generator)
    critic = DistributedDataParallel(critic)
    generator_optimizer = torch.optim.Adam(generator.parameters(), lr=2e-3, betas=(0.5, 0.999))
    critic_optimizer = torch.optim.SGD(critic.parameters(), lr=0.1 * (job.world if job.bug == "critic_rate" else 1))
    source = torch.Generator().manual_seed(job.args.seed + 7)
    for real, _ in job.local_batches():
        noise = torch.randn(scaffold.BATCH, LATENT, generator=source)
        fake = generator(noise[: len(real)] if job.bug == "same_noise" else job.share(noise))

        critic_optimizer.zero_grad()
        (F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()).backward()
        critic_optimizer.step()

        generator_optimizer.zero_grad()
        loss = F.softplus(-critic(fake)).mean()
        loss.backward()
        generator_optimizer.step()
        job.print_mean(loss)
