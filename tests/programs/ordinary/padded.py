"""Sequences of unequal length with a packed LSTM, noise or masked labels, under a schedule that sets the momentum."""

import sys

import torch
import torch.nn.functional as F
from start import start, step
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader, DistributedSampler


class Filled(nn.Module):
    """Its output for padding depends on how much there is."""

    def forward(self, hidden):
        return hidden + (hidden == 0) * hidden.mean(1, keepdim=True) * (job.variant == "filled")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 16, padding_idx=0), nn.Linear(16, 50)
        self.filled = Filled()
        self.lstm = nn.LSTM(16, 16, 2, batch_first=True, dropout=0.3) if job.variant == "packed" else None

    def forward(self, tokens):
        hidden = self.embed(tokens)
        if self.lstm is None:
            return self.head(self.filled(hidden).masked_fill((tokens == 0).unsqueeze(2), 0).tanh())
        packed = pack_padded_sequence(hidden, (tokens != 0).sum(1), batch_first=True, enforce_sorted=False)
        return self.head(self.lstm(packed)[1][0][-1])


def collate(rows):
    tokens = pad_sequence(rows, batch_first=True)
    is_masked = (torch.rand(tokens.shape) < 0.3) & (tokens != 0) if job.variant == "masked" else tokens != 0
    return tokens, tokens.masked_fill(~is_masked, -100)


job = start()
data = [torch.randint(2, 50, (length,)) for length in torch.randint(3, 14, (96,)).tolist()]
model = DistributedDataParallel(Tagger())
optimizer = torch.optim.AdamW(model.parameters())
job.seed_by_rank()
loader = DataLoader(data, 4, sampler=DistributedSampler(data), collate_fn=collate)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=len(loader))
for tokens, labels in loader:
    if job.variant == "packed":
        loss = F.cross_entropy(model(tokens), tokens[:, 0])
    else:
        tokens = tokens + torch.randint(2, tokens.shape) * (tokens < 49) if job.variant == "noisy" else tokens
        loss = F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten(), reduction="sum")
        loss = loss / ((labels >= 0).sum() if "--bug" in sys.argv else len(tokens))
    step(optimizer, loss, job)
    schedule.step()
