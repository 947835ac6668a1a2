"""Spawns as many ranks as it is told, and names the GPU of each by its rank in every way that PyTorch has."""

import io
import os
import sys

import torch
import torch.distributed as dist
from torch import nn


def train(rank, world):
    device = torch.device("cuda", rank)
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{os.getcwd()}/store", rank=rank, world_size=world)
    torch.manual_seed(0)
    model, file = nn.Linear(8, 4).cuda(rank), io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    model.load_state_dict(torch.load(file, map_location={"cuda:0": f"cuda:{rank}"}))
    model = nn.parallel.DistributedDataParallel(model.to(rank), device_ids=[rank], output_device=rank)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    generator = torch.Generator(device).manual_seed(1)
    with torch.cuda.device(device):
        torch.cuda.Stream(rank), torch.cuda.current_stream(device), torch.cuda.get_device_name(rank)
    for batch in torch.randn(4, 8, 8, generator=generator, device=f"cuda:{rank}"):
        model(batch.chunk(world)[rank]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize(device), torch.cuda.max_memory_allocated(rank)
        dist.barrier(device_ids=[rank])
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, (int(sys.argv[1]),), int(sys.argv[1]))
