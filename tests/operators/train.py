"""Trains a small network, on one process or under DDP, and prints a digest of its weights and of the generator."""

import argparse
import contextlib
import hashlib
import os

import faulty_device  # noqa: F401
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
for flag in "--bfloat16", "--tf32", "--bug", "--asserts", "--exact", "--hostile-name":
    parser.add_argument(flag, action="store_true")
parser.add_argument("--steps", type=int, default=3)
args = parser.parse_args()
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Gate(nn.Module):
    def forward(self, x):
        gate = x.sigmoid()
        scaled = x * (1.1 if args.bug and world > 1 else 1.0)  # The planted line.
        return gate * scaled + x


torch.manual_seed(0)
if args.tf32:
    torch.set_float32_matmul_precision("high")
model = nn.Sequential()
model.add_module("first", nn.Linear(32, 64))
model.add_module('"""\n\\ {x} \x1b[2J' if args.hostile_name else "gelu", nn.GELU())
model.add_module("norm", nn.LayerNorm(64))
model.add_module("gate", Gate())
model.add_module("relu", nn.ReLU())
model.add_module("last", nn.Linear(64, 10))
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(args.steps):
    inputs, targets = torch.randn(8, 32).chunk(world)[rank], torch.randint(10, (8,)).chunk(world)[rank]
    with torch.autocast("cpu", torch.bfloat16) if args.bfloat16 else contextlib.nullcontext():
        loss = F.cross_entropy(model(inputs), targets)
    if args.exact:
        with torch.no_grad():
            assert torch.equal(model(inputs), model(inputs))
    loss.backward()
    assert not (args.asserts and world > 1), "the gradients are not the expected ones"
    optimizer.step()
    optimizer.zero_grad()
state = [*model.state_dict().values(), torch.get_rng_state()]
print("digest", hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in state)).hexdigest())
