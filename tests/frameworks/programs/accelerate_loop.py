"""Accelerate's prepare and accumulate, with clipping and a warm-up.

--bug unprepared_loader: the DataLoader is left out of prepare, so every rank reads the same batches.
--bug clip_every_microbatch: clipping ignores sync_gradients, so each rank clips its own partial gradient.
--bug unprepared_model: the model is left out of prepare, so no gradient is reduced.
"""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--bug", choices=["unprepared_loader", "clip_every_microbatch", "unprepared_model"])
args = parser.parse_args()
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
set_seed(0)

loader = DataLoader(TensorDataset(torch.randn(256, 16), torch.randint(4, (256,))), batch_size=8, shuffle=True)
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=8)
optimizer, schedule = accelerator.prepare(optimizer, schedule)
if args.bug != "unprepared_model":
    model = accelerator.prepare(model)
if args.bug != "unprepared_loader":
    loader = accelerator.prepare(loader)

for x, y in loader:
    with accelerator.accumulate(model):
        accelerator.backward(nn.functional.cross_entropy(model(x), y))
        if accelerator.sync_gradients or args.bug == "clip_every_microbatch":
            accelerator.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
accelerator.end_training()
