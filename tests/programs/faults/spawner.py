"""Starts two ranks, of which the second raises. The argument is "spawn" for PyTorch's way, or "fork" for a bare one."""

import sys

import torch.distributed as dist
import torch.multiprocessing as mp


def train(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    dist.barrier()
    if rank == 1:
        raise ValueError("bad record")
    dist.barrier()


if __name__ == "__main__" and sys.argv[1] == "spawn":
    mp.spawn(train, nprocs=2)
elif __name__ == "__main__":
    ranks = [mp.get_context("fork").Process(target=train, args=(rank,)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(max(process.exitcode for process in ranks))
