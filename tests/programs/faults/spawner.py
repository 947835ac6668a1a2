"""Spawns two ranks, of which the second raises."""

import os

import torch.distributed as dist
import torch.multiprocessing as mp


def train(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    dist.barrier()
    if rank == 1:
        raise ValueError("bad record")
    dist.barrier()


if __name__ == "__main__":
    mp.start_processes(train, nprocs=2, start_method=os.environ["START_METHOD"])
