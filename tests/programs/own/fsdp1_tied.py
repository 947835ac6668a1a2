"""FSDP1 with flat parameters, on a bigram model whose output layer shares the embedding's weight."""

import scaffold
import torch
import torch.nn.functional as F
from networks import WIDTH, ResidualLayer
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

VOCABULARY = 29


class Bigram(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(ResidualLayer(), ResidualLayer())
        self.unembed = nn.Linear(WIDTH, VOCABULARY)
        self.embed.weight = self.unembed.weight

    def forward(self, tokens: Tensor) -> Tensor:
        return self.unembed(self.layers(self.embed(tokens)))


with scaffold.start(scaffold.make_parser(__doc__, ["untied", "local_clip"])) as job:
    bigram = Bigram()
    if job.bug == "untied":
        bigram.unembed.weight = nn.Parameter(bigram.embed.weight.detach().clone())
    policy = ModuleWrapPolicy({ResidualLayer})
    model = FullyShardedDataParallel(bigram, auto_wrap_policy=policy, device_id=torch.device("cpu"))
    optimizer = torch.optim.SGD(model.parameters(), lr=2.0, momentum=0.9)
    for tokens, targets in scaffold.token_batches(job.args.seed, VOCABULARY, 5):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(job.share(tokens)).flatten(0, 1), job.share(targets).flatten())
        loss.backward()
        if job.bug == "local_clip":
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        else:
            model.clip_grad_norm_(0.05)
        optimizer.step()
        job.print_mean(loss)
