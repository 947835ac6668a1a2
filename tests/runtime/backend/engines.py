"""Makes the default group on each engine."""

import functools
import importlib.util
import os
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from rankwise._linked import _comm

BUILD = Path(__file__).parents[3] / "build"
FORKED = ["shm", "gloo", "passed_in"]
LONG = timedelta(seconds=120)


@functools.cache
def probe():
    (path,) = (BUILD / "tests").glob("comm_probe*.so")
    spec = importlib.util.spec_from_file_location("comm_probe", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def stand_in_for_nccl(store, rank, size, timeout=LONG):
    """A backend whose tags are not trusted, so that all traffic takes the route that NCCL's would."""
    name = store.compare_set("segment", "", _comm.unique_name()).decode()
    return _comm.in_shared_memory(name, rank, list(range(size)), timeout)


def join_from_cpp(group, _options):
    if not group.global_ranks_in_group:
        return probe().join(group.timeout)
    return probe().subgroup(dist.group.WORLD._get_backend(torch.device("cpu")), group.global_ranks_in_group)


def start(engine, store, rank, world, timeout=LONG):
    """The engine "automatic" is whatever Python chooses, and "cpp" whatever rankwise::join does."""
    torch.set_num_threads(1)
    if engine in ("shm", "gloo", "mpi"):
        os.environ["RANKWISE_ENGINE"] = engine
    dist.Backend.register_backend("cpp", join_from_cpp, extended_api=True, devices=["cpu"])
    dist.init_process_group(
        "cpp" if engine in ("cpp", "mpi") else "rankwise",
        store=store,
        rank=rank,
        world_size=world,
        timeout=timeout,
        pg_options=stand_in_for_nccl if engine == "passed_in" else None,
    )


def segments():
    """The inode of each group that this process has in shared memory."""
    maps = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in maps if "memfd:rankwise-group" in line}
