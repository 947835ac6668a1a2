"""A rank that is killed or frozen, and the errors that the other ranks must then raise."""

import os
import re
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

SIGNALS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}
SHORT_SECONDS = 1.5


def inject(fault, moment, rank, world, culprit):
    """Returns on the ranks that survive, once they have raised what they should."""
    data = torch.ones(1_000_000 if moment == "midway" else 4)
    dist.barrier()
    if fault == "frozen":
        dist.group.WORLD.set_timeout(timedelta(seconds=SHORT_SECONDS))
    if rank == culprit:
        timer = threading.Timer(0.05, os.kill, (os.getpid(), SIGNALS[fault]))
        timer.start()
        while moment == "midway":
            dist.all_reduce(data, dist.ReduceOp.MAX)
        time.sleep(600)

    with pytest.raises(dist.DistBackendError) as caught:
        while moment != "message":
            dist.all_reduce(data, dist.ReduceOp.MAX)
        dist.recv(data, culprit) if rank % 2 == 0 else dist.send(data, culprit)
    patterns = {
        "killed": rf"lost a peer: rank {culprit} is (dead|gone)",
        "frozen": rf"(after {SHORT_SECONDS} s waiting for|in turn by) rank {culprit}$|rank {culprit} did not answer in",
    }
    assert re.search(patterns[fault], str(caught.value)), caught.value
    assert f"on rank {rank} of {world}" in str(caught.value)
