"""Fabric with a fixed number of devices.

--bug unwrapped: the loop calls the model that it gave to `setup`, so no gradient is reduced.
"""

import argparse

import torch
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--bug", choices=["unwrapped"])
args = parser.parse_args()
fabric = Fabric(accelerator="cpu", devices=2)
fabric.launch()
fabric.seed_everything(0)

data = TensorDataset(torch.randn(256, 16), torch.randint(4, (256,)))
original = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
model, optimizer = fabric.setup(original, torch.optim.AdamW(original.parameters(), lr=1e-2))
for x, y in fabric.setup_dataloaders(DataLoader(data, batch_size=8, shuffle=True)):
    fabric.backward(nn.functional.cross_entropy((original if args.bug else model)(x), y))
    optimizer.step()
    optimizer.zero_grad()
