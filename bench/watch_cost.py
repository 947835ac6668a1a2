"""Time a training step on two ranks: unwatched, with its calls logged, and with --watch.

The models are that of examples/gpt.py, and one of distilgpt2's architecture with random weights.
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
from rankwise._watch.install import install as watch_steps
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel

GPT = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "gpt.py"))
MODES = ("unwatched", "run", "run --watch")
WORLD = 2
WARM_UP = 3
SMALL_CALLS = 100


def model_and_text(name: str) -> tuple[nn.Module, Tensor]:
    if name == "small":
        return GPT["GPT"](width=128, layers=4), torch.randint(GPT["VOCABULARY"], (100_000,))
    return GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False)), torch.randint(50_000, (100, 2, 129))


def serve(name: str, mode: str, rank: int, folder: Path, turns: Connection) -> None:
    """Take one step at each turn, and answer with its seconds, its CPU seconds, and those of a small call."""
    if mode != "unwatched":
        collectives.install(str(folder), data=mode == "run --watch")
    if mode == "run --watch":
        watch_steps(str(folder))
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=WORLD)
    alone, _ = dist.new_subgroups(1)
    torch.manual_seed(0)
    (module, text), small = model_and_text(name), torch.zeros(8)
    model = DistributedDataParallel(module)
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        step = turns.recv()
        rows = text[(step * WORLD + rank) % len(text)]
        inputs, targets = GPT["local_batch"](text, step) if name == "small" else (rows[:, :-1], rows[:, 1:])
        start, cpu_start = time.perf_counter(), time.process_time()
        output = model(inputs)
        functional.cross_entropy(getattr(output, "logits", output).flatten(0, 1), targets.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        stepped, cpu_stepped = time.perf_counter(), time.process_time()
        for _ in range(SMALL_CALLS):
            dist.all_reduce(small, group=alone)
        turns.send((stepped - start, cpu_stepped - cpu_start, (time.process_time() - cpu_stepped) / SMALL_CALLS))


def start_job(name: str, mode: str, folder: Path) -> list[Connection]:
    folder.mkdir()
    ends = []
    for rank in range(WORLD):
        parent, child = multiprocessing.Pipe()
        arguments = (name, mode, rank, folder, child)
        multiprocessing.get_context("fork").Process(target=serve, args=arguments, daemon=True).start()
        child.close()
        ends.append(parent)
    return ends


def take_turn(job: list[Connection], step: int) -> tuple[float, ...]:
    for rank in job:
        rank.send(step)
    return tuple(max(column) for column in zip(*(rank.recv() for rank in job), strict=True))


def measure(name: str, steps: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {mode: start_job(name, mode, Path(scratch, mode.replace(" ", ""))) for mode in MODES}
        seconds: dict[str, list[tuple[float, ...]]] = {mode: [] for mode in MODES}
        for step in range(WARM_UP + steps):
            for turn in range(len(MODES)):
                mode = MODES[(step + turn) % len(MODES)]
                seconds[mode].append(take_turn(jobs[mode], step))
        for rank in multiprocessing.active_children():
            rank.kill()
        if [len(list(Path(scratch).glob(f"*/*.{kind}"))) for kind in ("calls", "history")] != [2 * WORLD, WORLD]:
            raise SystemExit("some ranks were not watched, which could look fast")

    print(f"{name:12} {'step':>9} {'ratio':>6} {'CPU ratio':>10} {'CPU of a small all_reduce':>26}")
    for mode in MODES:
        times = seconds[mode][WARM_UP:]
        step, _, call = (statistics.median(column) for column in zip(*times, strict=True))
        pairs = list(zip(times, seconds["unwatched"][WARM_UP:], strict=True))
        ratio, cpu_ratio = (statistics.median(timed[i] / plain[i] for timed, plain in pairs) for i in (0, 1))
        print(f"{mode:12} {step * 1e3:6.1f} ms {ratio:6.3f} {cpu_ratio:10.3f} {call * 1e6:23.1f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100, help="of the small model; the large one takes a fifth")
    steps = parser.parse_args().steps
    torch.set_num_threads(1)
    torch.optim.AdamW([torch.zeros(1)])  # Imports once what every rank would.
    measure("small", steps)
    measure("distilgpt2", max(1, steps // 5))


if __name__ == "__main__":
    main()
