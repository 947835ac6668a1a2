"""Rank 1 never makes its second call, and the others wait for it in a way that keeps them running."""

import sys
import time

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, _create_work_from_future


class Queue(Backend):
    """Like NCCL, it returns before anything has been exchanged."""

    def allreduce(self, tensors, options=None):
        done = torch.futures.Future()
        done.set_result(tensors)
        return _create_work_from_future(done)

    def getBackendName(self):
        return "queue"


def queued(step):
    dist.all_reduce(torch.zeros(1))
    while step == 1 and world > 1:  # As the host does in the next .item().
        pass


def poll(work, pause):
    while not work.is_completed():
        time.sleep(pause)


def polling_a_receive(step):
    if rank == 1:
        [dist.send(torch.zeros(1), peer) for peer in (0, 2)]
    elif world > 1:
        work = dist.irecv(torch.zeros(1), 1)
        work.wait() if step == 0 else poll(work, 0)


def polling_the_store(step):
    store = dist.distributed_c10d._get_default_store()
    store.add(f"step {step}", 1)
    while store.add(f"step {step}", 0) < world:
        time.sleep(0.001)


WAYS = {
    "queued": queued,
    "polling": lambda _: poll(dist.all_reduce(torch.zeros(1), async_op=True), 0),
    "polling_with_sleep": lambda _: poll(dist.all_reduce(torch.zeros(1), async_op=True), 0.1),
    "polling_a_receive": polling_a_receive,
    "polling_the_store": polling_the_store,
}
dist.Backend.register_backend("queue", lambda store, rank, size, timeout: Queue(rank, size), devices=["cpu"])
dist.init_process_group("queue" if sys.argv[1] == "queued" else "gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(3):
    model(torch.ones(1, 2)).sum().backward()
    if step == rank == 1:
        time.sleep(3000)
    WAYS[sys.argv[1]](step)
    optimizer.step()
