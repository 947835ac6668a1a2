"""Jobs in which rank 1 fails in a way that its output and its exit status do not show. The argument names the way."""

import os
import sys
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import rpc

RANK = int(os.environ["RANK"])
WORLD = int(os.environ["WORLD_SIZE"])


def join():
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    dist.barrier()


def load():
    if RANK == 1:
        raise ValueError("bad record")


def spin():
    while RANK == 1:
        pass


def sleep():
    time.sleep(600 if RANK == 1 else 0)


def crash():
    os.abort()


def before_init():
    sleep()
    join()


def busy_loop():
    join()
    spin()
    dist.barrier()


def barrier_in_finally():
    join()
    try:
        load()
        dist.all_reduce(torch.ones(4))
    finally:
        dist.barrier()


def dead_thread():
    join()
    loaded = threading.Event()
    threading.Thread(target=lambda: (load(), loaded.set())).start()
    loaded.wait()
    dist.barrier()


def wrapped_lost_peer():
    join()
    if RANK == 1:
        sys.exit(0)
    try:
        dist.barrier()
    except RuntimeError:
        raise KeyError("the step failed") from None


def over_rpc(function):
    rpc.init_rpc(
        f"worker{RANK}",
        rank=RANK,
        world_size=WORLD,
        rpc_backend_options=rpc.TensorPipeRpcBackendOptions(num_worker_threads=2),
    )
    if RANK == 2 % WORLD:  # Of three ranks, the first has nothing to do but wait.
        rpc.rpc_sync("worker1", function, timeout=0)
    rpc.shutdown()


def rpc_crash():
    over_rpc(crash)


def rpc_hang():
    over_rpc(sleep)


def rpc_exception():
    over_rpc(load)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
