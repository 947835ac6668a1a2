"""Resumes from a checkpoint, saves one every step, and tidies up, in the current folder and in the one it is given."""

import os
import shutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
folders = [Path(), Path(sys.argv[1])]
torch.manual_seed(0)
model = nn.Linear(16, 4)
for folder in folders:
    model.load_state_dict(torch.load(folder / "last.pt"))
dist.barrier()

if rank == 0:
    for folder in folders:
        os.remove(folder / "stale.txt")
        os.rename(folder / "notes.txt", folder / "notes.old")
        os.replace(folder / "draft.txt", folder / "final.txt")
        shutil.rmtree(folder / "scratch")
        shutil.move(folder / "runs", folder / "runs.old")
        (folder / "saved" / "steps").mkdir(parents=True)
        print("tidied", folder)

optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(5):
    x, y = (torch.randn(8, width).chunk(world)[rank] for width in (16, 4))
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= world
    optimizer.step()
    for folder in folders if rank == 0 else []:
        torch.save(model.state_dict(), folder / "last.pt")
        torch.save(model.state_dict(), folder / "saved" / "steps" / f"{step}.pt")
        with open(folder / "history.log", "a") as history:
            print("step", step, file=history)
        print("saved", folder, step)
