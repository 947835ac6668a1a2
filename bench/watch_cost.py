"""Time a training step of examples/gpt.py on two ranks: unwatched, with its calls logged, and with --watch.

The three jobs live side by side and take turns, so that a change in the machine's speed falls on all alike.
"""

import argparse
import multiprocessing
import runpy
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist
from rankwise._failure import collectives
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

GPT = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "gpt.py"))
MODES = ("unwatched", "run", "run --watch")
WORLD = 2
WARM_UP = 3
SMALL_CALLS = 100


def serve(mode: str, rank: int, folder: Path, turns: Connection) -> None:
    """Take one step at each turn, and answer with its seconds, its CPU seconds, and those of a small call."""
    if mode != "unwatched":
        collectives.install(str(folder), data=mode == "run --watch")
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=WORLD)
    alone, _ = dist.new_subgroups(1)
    torch.manual_seed(0)
    text, small = torch.randint(GPT["VOCABULARY"], (100_000,)), torch.zeros(8)
    model = DistributedDataParallel(GPT["GPT"](width=128, layers=4))
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        inputs, targets = GPT["local_batch"](text, turns.recv())
        start, cpu_start = time.perf_counter(), time.process_time()
        functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        stepped, cpu_stepped = time.perf_counter(), time.process_time()
        for _ in range(SMALL_CALLS):
            dist.all_reduce(small, group=alone)
        turns.send((stepped - start, cpu_stepped - cpu_start, (time.process_time() - cpu_stepped) / SMALL_CALLS))


def start_job(mode: str, folder: Path) -> list[Connection]:
    folder.mkdir()
    ends = []
    for rank in range(WORLD):
        parent, child = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=serve, args=(mode, rank, folder, child), daemon=True).start()
        child.close()
        ends.append(parent)
    return ends


def take_turn(job: list[Connection], step: int) -> tuple[float, ...]:
    for rank in job:
        rank.send(step)
    return tuple(max(column) for column in zip(*(rank.recv() for rank in job), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    torch.set_num_threads(1)
    torch.optim.AdamW([torch.zeros(1)])  # Imports once what every rank would.
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {mode: start_job(mode, Path(scratch, mode.replace(" ", ""))) for mode in MODES}
        seconds: dict[str, list[tuple[float, ...]]] = {mode: [] for mode in MODES}
        for step in range(WARM_UP + steps):
            for turn in range(len(MODES)):
                mode = MODES[(step + turn) % len(MODES)]
                seconds[mode].append(take_turn(jobs[mode], step))
        if len(list(Path(scratch).glob("*/*.calls"))) != WORLD * (len(MODES) - 1):
            raise SystemExit("some ranks were not watched, which could look fast")

    print(f"{'':12} {'step':>9} {'ratio':>6} {'CPU ratio':>10} {'CPU of a small all_reduce':>26}")
    for mode in MODES:
        times = seconds[mode][WARM_UP:]
        step, _, call = (statistics.median(column) for column in zip(*times, strict=True))
        pairs = list(zip(times, seconds["unwatched"][WARM_UP:], strict=True))
        ratio, cpu_ratio = (statistics.median(timed[i] / plain[i] for timed, plain in pairs) for i in (0, 1))
        print(f"{mode:12} {step * 1e3:6.1f} ms {ratio:6.3f} {cpu_ratio:10.3f} {call * 1e6:23.1f} us")


if __name__ == "__main__":
    main()
