"""Faults that Gloo does not report, on three ranks. In each, rank 1 differs from the others."""

from functools import partial

import torch
import torch.distributed as dist
from correct_calls import WORLD, start_ring, values


def scatter_columns(rank):
    weight = values(0, 4, 2 * WORLD)
    dist.scatter(torch.empty(4, 2), list(weight.chunk(WORLD, dim=1)) if rank == 0 else None, src=0)


def broadcast_column(rank):
    dist.broadcast(values(rank, 4, 4)[:, 0] if rank == 1 else values(rank, 4), src=0)


def all_reduce_column(rank):
    dist.all_reduce(values(rank, 4, 4)[:, 0])


def other_reduction(rank):
    dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX if rank == 1 else dist.ReduceOp.SUM)


def other_root(rank):
    return dist.broadcast(torch.ones(4), src=1 if rank == 1 else 0, async_op=True)


def other_shape_in_subgroup(rank):
    pair = dist.new_group([1, 2])
    if rank > 0:
        dist.all_reduce(torch.ones((2, 4) if rank == 1 else (4, 2)), group=pair)


def other_dtype_received(rank):
    if rank == 0:
        dist.send(torch.ones(4), 1)
    elif rank == 1:
        dist.recv(torch.empty(4, dtype=torch.int32), 0)


def _send_to_zero(rank, meanwhile):
    if rank == 0:
        dist.recv(torch.empty(4), 1)
    elif rank == 1:
        message = torch.ones(4)
        work = dist.isend(message, 0)
        meanwhile(message)
        work.wait()


sent_buffer_overwritten = partial(_send_to_zero, meanwhile=lambda message: message[2:].fill_(7))
sent_buffer_overwritten_by_numpy = partial(_send_to_zero, meanwhile=lambda message: message.numpy().fill(7))


def _reduce(rank, meanwhile):
    total = torch.ones(4)
    work = dist.all_reduce(total, async_op=True)
    dist.all_reduce(torch.ones(4))  # The first call has most likely finished by the end of this one.
    if rank == 1:
        meanwhile(total)
    work.wait()


result_read = partial(_reduce, meanwhile=lambda total: total[3].item())
result_listed = partial(_reduce, meanwhile=lambda total: total.tolist())
result_written_in_a_list = partial(_reduce, meanwhile=lambda total: torch._foreach_mul_([torch.ones(2), total], 2))


def result_read_before_its_future(rank):
    total, store = torch.ones(4), dist.distributed_c10d._get_default_store()
    if rank != 1:
        store.wait(["read"])
    future = dist.all_reduce(total, async_op=True).get_future()
    if rank == 1:
        total.sum()
        store.set("read", "")
    future.wait()


def never_waited_for(rank):
    total = torch.ones(4)
    dist.all_reduce(total, async_op=True)
    if rank == 1:
        total.sum()
    dist.barrier()


def result_sent_on(rank):
    total = torch.ones(4)
    work = dist.all_reduce(total, async_op=True)
    if rank == 0:
        dist.recv(torch.empty(4), 1)
    elif rank == 1:
        dist.send(total, 0)
    work.wait()


def gathered_input_overwritten(rank):
    local = torch.ones(4)
    work = dist.all_gather_single(torch.empty(4 * WORLD), local, async_op=True)
    if rank == 1:
        local.zero_()
    work.wait()


def batch_read(rank):
    work, received = start_ring(rank)
    if rank == 1:
        received.sum()
    work.wait()


def nan_sent(rank):
    gradient = torch.tensor([1, torch.nan if rank == 1 else 2.0])
    dist.all_reduce(gradient)
    dist.all_reduce(gradient)
