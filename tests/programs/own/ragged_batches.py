"""Each rank pads its batch to its own longest row, so only the collate_fn can join the ranks' batches."""

import scaffold
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

ROWS, VOCABULARY, CLASSES = 32, 23, 4


class BagOfTokens(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 12, padding_idx=0)
        self.classify = nn.Linear(12, CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.classify(self.embed(tokens).sum(1) / (tokens != 0).sum(1, keepdim=True))


parser = scaffold.make_parser(__doc__)
parser.add_argument("--fixed-length", action="store_true", help="pad every batch alike, which makes them joinable")
with scaffold.start(parser) as job:

    def collate(rows: list[Tensor]) -> tuple[Tensor, Tensor]:
        tokens = pad_sequence(rows, batch_first=True)
        if job.args.fixed_length:
            tokens = F.pad(tokens, (0, ROWS + 2 - tokens.shape[1]))
        return tokens, tokens[:, 0] % CLASSES

    model = DistributedDataParallel(BagOfTokens())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    # No two rows have one length, so no two ranks ever pad to the same one.
    rows = [torch.randint(1, VOCABULARY, (length,)) for length in range(3, ROWS + 3)]
    for tokens, labels in DataLoader(rows, 4, sampler=DistributedSampler(rows), collate_fn=collate):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens), labels)
        loss.backward()
        optimizer.step()
        job.print_mean(loss)
