"""Correct uses of torch.distributed on three ranks, each of which checks its own results."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from old_torch import IS_OLD
from rankwise._linked._watcher import RaceDetectionPause
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

WORLD = 3


def values(rank, *shape, dtype=torch.float32):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(rank)) * 5).to(dtype)


def all_values(*shape):
    return torch.stack([values(rank, *shape) for rank in range(WORLD)])


def reductions(rank):
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int8, torch.bool):
        bitwise = () if dtype.is_floating_point else (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)
        for op in (ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX, *bitwise):
            dist.all_reduce(values(rank, 300, dtype=dtype), op)
    dist.all_reduce(values(rank, 5), ReduceOp.AVG)
    dist.all_reduce(torch.full((4,), 6e4, dtype=torch.float16))
    dist.all_reduce(values(rank, 4, dtype=torch.complex64))
    dist.all_reduce(torch.empty(0))
    dist.all_reduce(torch.eye(3).to_sparse())
    dist.reduce(values(rank, 7), dst=1)
    transposed = values(rank, 300, 200).t()
    dist.all_reduce(transposed)
    torch.testing.assert_close(transposed, all_values(300, 200).sum(0).t())
    shard = torch.empty(2)
    dist.reduce_scatter(shard, list(values(rank, WORLD, 2)))
    dist.reduce_scatter_single(shard, values(rank, WORLD * 2))
    torch.testing.assert_close(shard, all_values(WORLD * 2).sum(0).chunk(WORLD)[rank])


def movements(rank):
    local, gathered = values(rank, 2, 3), [torch.empty(2, 3) for _ in range(WORLD)]
    dist.broadcast(local.clone() if rank == 2 else torch.full((2, 3), torch.nan), src=2)
    dist.all_gather(gathered, local)
    dist.gather(local, gathered if rank == 1 else None, dst=1)
    dist.scatter(local, gathered if rank == 1 else None, src=1)
    assert torch.equal(local, values(rank, 2, 3))
    if rank == 1:
        with pytest.raises(RuntimeError, match="expected length"):
            dist.all_gather(gathered[1:], local)
    whole = torch.empty(WORLD * 2, 3)
    dist.all_gather_single(whole, local)
    dist.all_to_all_single(torch.empty_like(whole), whole + rank)
    dist.all_to_all_single(torch.empty(WORLD * rank, 2), values(rank, 3, 2), [rank] * WORLD, [0, 1, 2])
    if not IS_OLD:  # Older Gloo has no all_to_all.
        dist.all_to_all(gathered, list(values(rank, WORLD, 2, 3)))
    objects = [None] * WORLD
    dist.all_gather_object(objects, "x" * rank)
    dist.broadcast_object_list(objects, src=1)
    assert objects == ["", "x", "xx"]
    dist.monitored_barrier()
    pair = dist.new_group([0, 2])
    if rank != 1:
        dist.broadcast(local, src=2, group=pair)


def coalesced(rank):
    world, terms = dist.group.WORLD, [values(rank, 3), values(rank, 2, 3)]
    with dist._coalescing_manager():
        for term in terms:
            dist.all_reduce(term)
    with dist._coalescing_manager(async_ops=True) as manager:
        for term in terms:
            dist.all_gather_single(torch.empty(WORLD * term.numel()), term.flatten() + rank)
    manager.wait()
    shards = functional.reduce_scatter_single_coalesced([values(rank, 3), values(rank, 6)], "sum", [0, 0], world)
    shards[0] + 1
    world.allgather_coalesced(
        [[torch.empty(3), torch.empty(6)] for _ in range(WORLD)], [values(rank, 3), values(rank, 6)]
    ).wait()


def messages(rank):
    after, before = (rank + 1) % WORLD, (rank - 1) % WORLD
    local, received = values(rank, 4), torch.empty(4)
    works = dist.batch_isend_irecv([dist.P2POp(dist.isend, local, after), dist.P2POp(dist.irecv, received, before)])
    local.sum()
    for work in works:
        work.wait()
    assert torch.equal(received, values(before, 4))
    for size in (3, 4) if rank == 1 else ():
        with pytest.raises(RuntimeError, match="contiguous"):
            dist.send(values(rank, size, 2)[:, 0], 2)
        dist.send(values(size, size), 2)
    for size in (3, 4) if rank == 2 else ():
        dist.recv(torch.empty(size), 1)
    if rank == 0:
        assert {dist.recv(received, tag=7), dist.recv(received, tag=7)} == {1, 2}
    else:
        dist.send(local, 0, tag=7)
    local.zero_()


def overlapping_work(rank):
    flat = values(rank, 12)
    work = dist.all_reduce(flat[4:8], async_op=True)
    flat[:4].zero_(), flat[8:].sum(), flat[torch.tensor([0, 9])], flat.view(3, 4).t().detach(), flat.numpy()
    torch.zeros_like(flat), flat.new_empty(3), flat.to(torch.float32), flat.contiguous(), flat[:4].tolist()
    with RaceDetectionPause():
        flat.sum()
    work.wait()
    flat.zero_()

    matrix = torch.empty(WORLD, 4, 2)
    work = dist.all_gather([part[:, 0] for part in matrix], values(rank, 4), async_op=True)
    matrix[:, :, 1] = 0
    work.wait()

    work = dist.all_reduce(flat, async_op=True)
    while not work.is_completed():
        pass
    flat += 1
    work.wait()
    dist.all_reduce(flat, async_op=True).get_future().wait()[0].add_(rank)
    dist.all_reduce(flat, async_op=True).get_future().then(lambda done: done.value()[0].add_(rank)).wait()
    work = dist.all_reduce(flat, async_op=True)
    dist.barrier()
    flat += rank
    work.wait()

    result = functional.all_gather_single(flat, 0, dist.group.WORLD)
    assert result.view(WORLD, -1).sum().isfinite()


def training(rank):
    def halve_later(_, bucket):
        future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        return future.then(lambda done: done.value()[0].div_(WORLD))

    for hook in (None, halve_later, default_hooks.fp16_compress_hook):
        network = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 1))
        network.unused = nn.Parameter(torch.ones(3))
        options = {"bucket_cap_mb": 0.001, "gradient_as_bucket_view": True, "find_unused_parameters": True}
        model = DistributedDataParallel(network, **options)
        if hook:
            model.register_comm_hook(None, hook)
        for _ in range(2):
            with model.no_sync():
                model(values(rank, 4, 64)).mean().backward()
            model(values(rank, 4, 64)).mean().backward()
            model.zero_grad(set_to_none=False)


class Batching(torch._C._distributed_c10d.Backend):
    """Gloo with two traits of NCCL: a synchronous call has no Work, and a batch starts its messages at its end."""

    supports_coalescing = True

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo, self.batch = dist.ProcessGroupGloo(store, rank, size, timeout), []

    def allreduce(self, tensors, options):
        self.gloo.allreduce(tensors, options).wait()

    def send(self, *arguments):
        self.batch.append((self.gloo.send, arguments))

    def recv(self, *arguments):
        self.batch.append((self.gloo.recv, arguments))

    def start_coalescing(self):
        self.batch = []

    def end_coalescing(self):
        return Batch([start(*arguments) for start, arguments in self.batch])


class Batch(dist.Work):
    def __init__(self, works):
        super().__init__()
        self.works = works

    def wait(self, timeout=None):
        return all(work.wait() for work in self.works)


def start_ring(rank):
    dist.Backend.register_backend("batching", Batching, devices=["cpu"])
    group, received = dist.new_group(backend="batching"), torch.zeros(4)
    dist.all_reduce(values(rank, 4), group=group)
    send = dist.P2POp(dist.isend, values(rank, 4), (rank + 1) % WORLD, group)
    (work,) = dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, received, (rank - 1) % WORLD, group)])
    return work, received


def python_backend(rank):
    if IS_OLD:  # Older PyTorch lets no Python class be a Backend.
        return
    work, received = start_ring(rank)
    work.wait()
    assert torch.equal(received, values((rank - 1) % WORLD, 4))


def lifetimes(rank):
    group = dist.new_group()
    tensor = values(rank, 4)
    dist.all_reduce(tensor, group=group, async_op=True).wait()
    dist.barrier(group)
    handle, storage = weakref.ref(group), weakref.ref(tensor.untyped_storage())
    dist.destroy_process_group(group)
    del group, tensor
    gc.collect(0)
    assert handle() is None and storage() is None


def every_call(rank):
    for part in (reductions, movements, coalesced, messages, overlapping_work, training, python_backend, lifetimes):
        part(rank)
