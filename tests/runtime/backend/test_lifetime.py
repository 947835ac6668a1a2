"""How a group begins and ends, and what its callbacks may do."""

import threading
from datetime import timedelta
from pathlib import Path

import engines
import pytest
import torch
import torch.distributed as dist
from driver import rankwise


@pytest.mark.ranks(1, init=False)
def test_joining_names_the_ranks_that_never_came():
    with pytest.raises(dist.DistBackendError, match="waiting for ranks 1, 2"):
        engines.start("shm", dist.HashStore(), 0, 3, timedelta(seconds=0.1))


@pytest.mark.ranks(3, init=False)
@pytest.mark.parametrize("early", [0, 1])
def test_a_restarted_job_ignores_what_its_first_attempt_left_in_the_store(early, rank, tmp_path):
    store = dist.FileStore(str(tmp_path / "store"), -1)
    if rank == early:
        with pytest.raises(dist.DistBackendError, match="timed out"):
            engines.start("shm", store, rank, 3, timedelta(seconds=0.1))
        # A new process would count its groups from the start.
        dist.distributed_c10d._world.group_count = 0
        store.set("restarted", "")
    store.wait(["restarted"])
    engines.start("shm", store, rank, 3, timedelta(seconds=30))
    dist.all_reduce(data := torch.ones(1))
    assert data.item() == 3


def test_a_programs_own_exit_handler_can_still_communicate(tmp_path):
    program = tmp_path / "late.py"
    program.write_text(
        "import atexit, os, pathlib\n"
        "def report():\n"
        "    dist.all_reduce(data := torch.ones(1))\n"
        "    pathlib.Path('sum-' + os.environ['RANK']).write_text(str(data.item()))\n"
        "atexit.register(report)\n"
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('rankwise')\n"
    )
    outcome = rankwise("run", "-n", 2, program)
    assert outcome.verdict == "ok", outcome.text
    assert [path.read_text() for path in Path().glob("sum-*")] == ["2.0", "2.0"]


@pytest.mark.ranks(2, backend="rankwise")
@pytest.mark.parametrize("through_future", [False, True])
def test_a_callback_may_wait_for_a_later_call(through_future, rank):
    posted = threading.Event()
    later = []

    def callback(_):
        posted.wait()
        (later[0].get_future() if through_future else later[0]).wait()

    # Rank 1 comes late, so that on rank 0 the callback is not run at once by the thread that attaches it.
    if rank == 1:
        dist.recv(torch.ones(1), 0)
    first = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    chained = first.then(callback) if rank == 0 else first
    later.append(dist.all_reduce(data := torch.ones(1), async_op=True))
    posted.set()
    if rank == 0:
        dist.send(torch.ones(1), 1)
    chained.wait()
    assert rank == 1 or data.item() == 2
    later[0].wait()
