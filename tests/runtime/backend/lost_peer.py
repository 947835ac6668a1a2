"""A rank that is killed or frozen, and what the others must then say."""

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


def play(fault, scene, rank, world, victim):
    """Returns on the ranks that survive, once they have raised what they should."""
    data = torch.ones(1_000_000 if scene == "midway" else 4)
    dist.barrier()
    if fault == "frozen":
        dist.group.WORLD.set_timeout(timedelta(seconds=SHORT_SECONDS))
    if rank == victim:
        strike = threading.Timer(0.05, os.kill, (os.getpid(), SIGNALS[fault]))
        strike.start()
        while scene == "midway":
            dist.all_reduce(data, dist.ReduceOp.MAX)
        time.sleep(600)

    with pytest.raises(dist.DistBackendError) as caught:
        while scene != "message":
            dist.all_reduce(data, dist.ReduceOp.MAX)
        dist.recv(data, victim) if rank % 2 == 0 else dist.send(data, victim)
    said = {
        "killed": rf"lost a peer: rank {victim} is (dead|gone)",
        "frozen": rf"(after {SHORT_SECONDS} s waiting for|in turn by) rank {victim}$|rank {victim} did not answer in",
    }
    assert re.search(said[fault], str(caught.value)), caught.value
    assert f"on rank {rank} of {world}" in str(caught.value)
