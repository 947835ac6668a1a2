"""Time the backend's collectives beside Gloo from Python, and beside Open MPI and memcpy from C++.

A size is that of the whole tensor: the output of an all-gather, and the input of a reduce-scatter.
"""

import argparse
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

SIZES = [4, 1 << 10, 1 << 14, 1 << 16, 1 << 18, 1 << 20, 1 << 22, 1 << 24, 1 << 26]
OPERATIONS = ["all_reduce", "async_all_reduce", "all_gather", "fill_and_all_gather", "reduce_scatter", "send_recv"]
DTYPES = ["float32", "bfloat16"]
BATCHES = 5
BATCH_SECONDS = 0.02

Step = Callable[[], object]
Timings = dict[tuple[str, str, int], list[float]]


def time_batch(step: Step, calls: int) -> float:
    """Seconds for each call, on the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    slowest = torch.tensor((time.perf_counter() - start) / calls)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def median_seconds(steps: list[Step]) -> list[float]:
    """The steps take turns, so that a slow spell of the machine falls on all alike."""
    calls = [max(1, int(BATCH_SECONDS / time_batch(step, 2))) for step in steps]
    batches = [[time_batch(*pair) for pair in zip(steps, calls, strict=True)] for _ in range(BATCHES)]
    return [statistics.median(column) for column in zip(*batches, strict=True)]


def step_of(operation: str, dtype: torch.dtype, size: int, group: dist.ProcessGroup) -> Step:
    rank, world = dist.get_rank(), dist.get_world_size()
    data = torch.ones(size // dtype.itemsize, dtype=dtype)
    piece = torch.ones(max(len(data) // world, 1), dtype=dtype)
    whole = piece.repeat(world)
    first, second = (dist.send, dist.recv) if rank % 2 == 0 else (dist.recv, dist.send)
    return {
        "all_reduce": lambda: dist.all_reduce(data, group=group),
        "async_all_reduce": lambda: dist.all_reduce(data, group=group, async_op=True).wait(),
        "all_gather": lambda: dist.all_gather_single(whole, piece, group=group),
        "fill_and_all_gather": lambda: dist.all_gather_single(whole, piece.fill_(1), group=group),
        "reduce_scatter": lambda: dist.reduce_scatter_single(piece, whole, group=group),
        "send_recv": lambda: (first(data, rank ^ 1, group), second(data, rank ^ 1, group)),
    }[operation]


def time_python(rank: int, world: int, results: Connection, sizes: list[int]) -> None:
    groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
    timings: Timings = {}
    for operation, dtype, size in product(OPERATIONS, DTYPES, sizes):
        seconds = median_seconds([step_of(operation, getattr(torch, dtype), size, each) for each in groups])
        timings[operation, dtype, size] = [1e6 * each / (1 + (operation == "send_recv")) for each in seconds]
    if rank == 0:
        results.send(timings)


def time_death(rank: int, world: int, results: Connection) -> None:
    moment = torch.tensor(time.monotonic() + 0.3, dtype=torch.float64)
    dist.broadcast(moment, 0)
    if rank == world - 1:
        time.sleep(moment.item() - time.monotonic())
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        dist.barrier()
    except dist.DistBackendError:
        if rank == 0:
            results.send(time.monotonic() - moment.item())


def on_ranks(world: int, body: Callable[..., None], *arguments: object, engine: str = "shm"):
    """Returns what rank 0 sends."""

    def run(rank: int) -> None:
        os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "RANKWISE_ENGINE": engine}
        torch.set_num_threads(1)
        dist.init_process_group("rankwise", store=dist.FileStore(f"{folder}/store", -1), rank=rank, world_size=world)
        body(rank, world, sender, *arguments)
        dist.destroy_process_group()

    fork = multiprocessing.get_context("fork")
    receiver, sender = fork.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [fork.Process(target=run, args=(rank,)) for rank in range(world)]
        for each in ranks:
            each.start()
        sender.close()
        result = receiver.recv()
        for each in ranks:
            each.join()
    return result


def time_cpp(world: int, sizes: list[int]) -> Timings:
    program = Path(__file__).parents[1] / "build/collectives_bench"
    # Open MPI binds ranks to cores by itself, and yields while it waits if there are too few.
    options = ["--allow-run-as-root", "--oversubscribe", "--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    command = ["mpirun", *options, "-n", str(world), str(program), *map(str, sizes)]
    lines = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    return {(row[0], row[1], int(row[2])): [float(each) for each in row[3:]] for row in map(str.split, lines)}


def shortfalls(operation: str, size: int, over_gloo: float, over_mpi: float | None, of_memcpy: float) -> list[str]:
    reduces = operation.endswith("all_reduce")
    gloo = (10 if size <= 1 << 20 else 5) if reduces else 1
    mpi = (1.3 if size >= 1 << 16 else 0.5) if reduces else (1 if size >= 1 << 16 else 0)
    return [
        *([f"{gloo}x Gloo"] if over_gloo < gloo else []),
        *([f"{mpi}x MPI"] if over_mpi is not None and over_mpi < mpi else []),
        *(["1.5x memcpy"] if operation == "send_recv" and size >= 1 << 20 and of_memcpy > 1.5 else []),
    ]


def report(world: int, python: Timings, cpp: Timings) -> None:
    heads = ["bytes", "Python", "Gloo", "ratio", "C++", "Open MPI", "ratio", "memcpy", "C++/memcpy"]
    for operation in OPERATIONS:
        for dtype in DTYPES:
            print(f"\n{operation}, {dtype}, {world} ranks, in microseconds")
            print("".join(f"{head:>11}" for head in heads), " short of")
            for key in (key for key in python if key[:2] == (operation, dtype)):
                (ours, gloo), (native, mpi, copy) = python[key], cpp[key]
                over_mpi = mpi / native if mpi else None
                figures = [ours, gloo, gloo / ours, native, mpi or None, over_mpi, copy, native / copy]
                cells = "".join(f"{'-':>11}" if each is None else f"{each:11.2f}" for each in figures)
                short = shortfalls(operation, key[2], gloo / ours, over_mpi, native / copy)
                print(f"{key[2]:11}{cells}  {', '.join(short)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4], help="even numbers")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="in bytes")
    options = parser.parse_args()
    for world in options.ranks:
        report(world, on_ranks(world, time_python, options.sizes), time_cpp(world, options.sizes))
    print()
    for engine in "shm", "gloo":
        worst = max(on_ranks(4, time_death, engine=engine) for _ in range(5))
        print(f"from SIGKILL of a peer to the exception, on {engine}, worst of 5: {1e3 * worst:.0f} ms")


if __name__ == "__main__":
    main()
