"""Time training on 2 ranks beside PyTorch's DDP, FSDP2 and tensor parallelism on Gloo, and measure FSDP's memory.

A step is two microbatches, clipping and AdamW, with dropout on and one thread for each rank. Rankwise cuts its layers
into four blocks in every row, so all its rows compute the same bits.
"""

import argparse
import contextlib
import re
import statistics
from typing import NamedTuple

from measuring import RANKWISE, ROOT, run, seconds_of

ROWS, CONTEXT, MICROBATCHES = 4, 128, 2
PROGRAM = ROOT / "build/training_bench"


class Size(NamedTuple):
    vocabulary: int
    width: int
    heads: int
    layers: int


SIZES = {"distilgpt2": Size(50257, 768, 12, 6), "3M": Size(256, 256, 4, 4)}
STEPS = {"distilgpt2": 3, "3M": 11}


def run_pytorch(kind: str, name: str) -> None:
    """One rank. The kind "alone" does a data-parallel rank's work and sends nothing."""
    import torch
    import torch.distributed as dist
    from plain_gpt2 import Gpt2
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Replicate, Shard
    from torch.distributed.tensor import parallel as tp

    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    mesh = dist.init_device_mesh("cpu", (2,))
    model = Gpt2(*SIZES[name])
    tokens = torch.randint(SIZES[name].vocabulary, (MICROBATCHES, ROWS, CONTEXT))
    if kind == "dp":
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    elif kind == "fsdp":
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=mesh)
    elif kind == "tp":
        plan = {f"blocks.*.{layer}": tp.ColwiseParallel() for layer in ("qkv", "up")}
        plan |= {f"blocks.*.{layer}": tp.RowwiseParallel() for layer in ("out", "down")}
        plan["wte"] = tp.RowwiseParallel(input_layouts=Replicate())
        plan["head"] = tp.ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
        tp.parallelize_module(model, mesh, plan)
        model.head.weight = model.wte.weight
    optimizer = torch.optim.AdamW(model.parameters())

    def whole(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def step() -> None:
        optimizer.zero_grad()
        with tp.loss_parallel() if kind == "tp" else contextlib.nullcontext():
            for rows in tokens if kind == "tp" else [tokens[dist.get_rank()]]:
                model(rows).backward()
        # clip_grad_norm_ refuses a mixture of DTensors and plain tensors.
        kinds = [[p for p in model.parameters() if isinstance(p, DTensor) == each] for each in (True, False)]
        norm = torch.hypot(*(whole(torch.nn.utils.get_total_norm([p.grad for p in each])) for each in kinds))
        for each in kinds:
            torch.nn.utils.clip_grads_with_norm_(each, 1.0, norm)
        optimizer.step()

    step()
    seconds = statistics.median(seconds_of(step) for _ in range(STEPS[name]))
    if dist.get_rank() == 0:
        print("figure", seconds)
    dist.destroy_process_group()


def output(ranks: int, *command: object) -> str:
    return run([RANKWISE, "run", "-n", ranks, *command])


def figure_in(text: str) -> float:
    return float(re.findall(r"figure (\S+)", text)[0])


def figure(ranks: int, *command: object) -> float:
    return figure_in(output(ranks, *command))


def compare_speed(name: str) -> None:
    def native(ranks: int, kind: str) -> float:
        return figure(ranks, PROGRAM, kind, *SIZES[name], MICROBATCHES, ROWS, CONTEXT, STEPS[name])

    def row(title: str, first: float, second: float) -> None:
        tokens = MICROBATCHES * ROWS * CONTEXT
        print(f"{title:44}{tokens / first:10.1f}{tokens / second:10.1f}{second / first:8.2f}", flush=True)

    print(f"\n{name + ', tokens per second':44}{'first':>10}{'second':>10}{'ratio':>8}")
    peers = {}
    for kind, peer in ("dp", "DDP"), ("fsdp", "FSDP2"), ("tp", "tensor parallelism"):
        peers[kind] = figure(2, __file__, "--rank-of", kind, name)
        row(f"Rankwise and {peer} (target 1)", native(2, kind), peers[kind])
    row("No communication, and DDP", figure(2, __file__, "--rank-of", "alone", name), peers["dp"])
    row("One rank, and plain LibTorch (target 0.87)", native(1, "dp"), native(1, "plain"))


def compare_memory() -> None:
    """Microbatches of 8 tokens leave next to nothing but parameters, gradients and optimizer state."""
    size = SIZES["distilgpt2"]._replace(layers=24)
    sharded, plain = (figure(ranks, PROGRAM, kind, *size, 4, 1, 8) for ranks, kind in [(4, "fsdp"), (1, "plain")])
    alone = figure(1, PROGRAM, "fsdp", *size, 4, 1, 8)
    print(f"\n24 layers, peak of all tensors: {sharded / 1e6:.0f} MB on a rank of 4 (target 40%), which is")
    print(f"{sharded / alone:.0%} of {alone / 1e6:.0f} MB on one,", end=" ")
    print(f"and {sharded / plain:.0%} of plain LibTorch's {plain / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*SIZES, "memory"], help=f"of {', '.join(SIZES)} and memory")
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for part in options.parts:
        if options.rank_of:
            run_pytorch(options.rank_of, part)
        elif part == "memory":
            compare_memory()
        else:
            compare_speed(part)


if __name__ == "__main__":
    main()
