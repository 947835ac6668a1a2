"""Run with --watch on three ranks, once for each fault of rank 1."""

import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.broadcast(torch.ones(2, 3), 0)
fault = sys.argv[1] if dist.get_rank() == 1 else None
if fault == "raised":
    raise ValueError("bad record")
dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX if fault == "disagreed" else dist.ReduceOp.SUM)
