"""Train a GPT-2 of 24M parameters with DDP on GPUs for the given number of steps, and print the median step's time."""

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
from plain_gpt2 import Gpt2
from rankwise._launch import shared_gpus
from torch.nn.parallel import DistributedDataParallel

VOCABULARY = 8192


def main() -> None:
    if int(os.environ["WORLD_SIZE"]) > shared_gpus.count_gpus():
        shared_gpus.pose_as_own_host()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % shared_gpus.count_gpus())
    dist.init_process_group("nccl")
    torch.manual_seed(0)
    batches = torch.randint(VOCABULARY, (int(sys.argv[1]), 8, 256)).cuda()
    model = DistributedDataParallel(Gpt2(VOCABULARY, width=512, heads=8, layers=6).cuda())
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    seconds = []
    for batch in batches:
        start = time.perf_counter()
        model(batch.chunk(dist.get_world_size())[dist.get_rank()]).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        print(f"step {statistics.median(seconds)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
