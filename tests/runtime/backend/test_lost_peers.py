import os
import signal
import time
from datetime import timedelta

import engines
import lost_peer
import pytest
import torch
import torch.distributed as dist
from old_torch import IS_OLD


def with_a_lost_rank(engine, fault, moment, rank, world, folder):
    """The lost rank is a forked child, because a rank that is killed fails its test."""
    culprit = world // 2
    child = os.fork() if rank == culprit else None
    store = dist.FileStore(str(folder / "store"), -1)
    if child:
        store.wait([f"raised/{peer}" for peer in range(world) if peer != culprit])
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        return
    try:
        engines.start(engine, store, rank, world)
        lost_peer.inject(fault, moment, rank, world, culprit)
    finally:
        if rank == culprit:
            os._exit(1)
        store.set(f"raised/{rank}", "")


@pytest.mark.ranks(2, 3, 4, 7, init=False)
@pytest.mark.parametrize("fault", lost_peer.SIGNALS)
@pytest.mark.parametrize("engine", engines.FORKED)
def test_all_ranks_name_a_rank_that_is_lost_before_a_collective(engine, fault, rank, world_size, tmp_path):
    with_a_lost_rank(engine, fault, "collective", rank, world_size, tmp_path)


@pytest.mark.ranks(4, init=False)
@pytest.mark.parametrize("moment", ["midway", "message"])
@pytest.mark.parametrize("fault", lost_peer.SIGNALS)
@pytest.mark.parametrize("engine", ["shm", "gloo"])
def test_all_ranks_name_a_rank_that_is_lost_in_other_places(engine, fault, moment, rank, world_size, tmp_path):
    with_a_lost_rank(engine, fault, moment, rank, world_size, tmp_path)


@pytest.mark.ranks(3, backend="rankwise")
def test_a_subgroup_names_ranks_as_the_job_does(rank):
    group = dist.new_group([1, 2])
    if rank == 1:
        with pytest.raises(dist.DistBackendError, match="on rank 1 in a group of 2: lost a peer: rank 2 has left"):
            dist.barrier(group)
    dist.destroy_process_group(group)
    dist.barrier()


@pytest.mark.ranks(2, backend="rankwise")
def test_a_wait_that_times_out_may_be_repeated(rank):
    data = torch.ones(1)
    if rank == 1:
        dist.recv(torch.ones(1), 0)
    work = dist.all_reduce(data, async_op=True)
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"timed out after 0\.5 s waiting for rank 1"):
            work.wait(timedelta(seconds=0.5))
        dist.send(torch.ones(1), 1)
    work.wait()
    assert data.item() == 2


@pytest.mark.ranks(3, backend="rankwise")
def test_a_monitored_barrier_names_every_missing_rank(rank):
    group = dist.new_group()
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="waiting for ranks 1 and 2"):
            # In PyTorch 2.9, dist.monitored_barrier refuses every backend but Gloo.
            (dist.ProcessGroup if IS_OLD else dist).monitored_barrier(group, timedelta(seconds=0.1))
    dist.barrier()


@pytest.mark.ranks(2, backend="rankwise")
def test_a_waiting_rank_sleeps(rank):
    for call in dist.barrier, lambda: (dist.recv if rank == 0 else dist.send)(torch.ones(1), 1 - rank):
        time.sleep(rank)
        before = time.process_time()
        call()
        assert time.process_time() - before < 0.2


@pytest.mark.ranks(2, backend="rankwise")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_cannot_use_the_group_or_leave_it_in_its_parents_name(rank):
    dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
    pending = dist.irecv(torch.ones(1), 1 - rank)
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(RuntimeError, match="forked child"):
                dist.barrier()
            with pytest.raises(RuntimeError, match="forked child"):
                pending.wait()
            assert not engines.segments()
            dist.destroy_process_group()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    dist.barrier()
    dist.send(torch.ones(1), 1 - rank)
    pending.wait()


@pytest.mark.ranks(2, init=False)
@pytest.mark.parametrize("engine", engines.FORKED)
def test_leaving_fails_a_receive_that_nothing_matches_and_the_store_serves_a_new_group(engine, rank, tmp_path):
    store = dist.FileStore(str(tmp_path / "store"), -1)
    for _ in range(2):
        engines.start(engine, store, rank, 2)
        future = dist.irecv(torch.ones(1), 1 - rank).get_future()
        dist.barrier()
        dist.destroy_process_group()
        with pytest.raises(RuntimeError, match=r"closed the group|lost a peer"):
            future.wait()


@pytest.mark.ranks(3, backend="rankwise")
def test_a_timeout_that_a_rank_recovered_from_is_not_blamed_later(rank):
    group = dist.new_group()
    if rank == 1:
        with pytest.raises(dist.DistBackendError, match="waiting for rank 2"):
            dist.irecv(torch.ones(1), 2, group).wait(timedelta(seconds=0.05))
    dist.barrier(group)
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"rank 1 has left the group$"):
            dist.recv(torch.ones(1), 1, group)
    elif rank == 1:
        dist.destroy_process_group(group)
    dist.barrier()


@pytest.mark.ranks(2, init=False)
def test_on_gloo_the_calls_after_a_timeout_fail_at_once_and_quote_it(rank, tmp_path):
    store = dist.FileStore(str(tmp_path / "store"), -1)
    engines.start("gloo", store, rank, 2)
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="waiting for rank 1"):
            dist.irecv(torch.ones(1), 1).wait(timedelta(seconds=0.05))
        for call in dist.barrier, lambda: dist.send(torch.ones(1), 1):
            with pytest.raises(dist.DistBackendError, match=r"out of step since this error: recv .* timed out"):
                call()
        store.set("done", "")
    store.wait(["done"])
