"""Time pipelines on 2 ranks beside torch.distributed.pipelining on Gloo, and measure their activation memory.

Both sides have the same cuts and schedule, sum the tied table's two gradients, clip, and run AdamW. The ideal is twice
Rankwise's speed on one rank, less the schedule's idle share.
"""

import argparse
import re
import statistics

from measuring import seconds_of
from training import CONTEXT, PROGRAM, SIZES, STEPS, Size, figure, figure_in, output

MICROBATCHES, ROWS = 4, 2
PEERS = {
    "gpipe": "GPipe",
    "1f1b": "1F1B",
    "interleaved": "Interleaved1F1B",
    "zero-bubble": "InterleavedZeroBubble",  # With one stage for each rank, it is ZB-H1.
}


def run_pytorch(name: str, schedule: str, stage_of: list[int]) -> None:
    import torch
    import torch.distributed as dist
    from plain_gpt2 import Gpt2
    from torch.distributed import pipelining

    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    rank, count = dist.get_rank(), stage_of[-1] + 1
    model = Gpt2(*SIZES[name])
    layers = model.layers()
    parts = {
        stage: torch.nn.Sequential(*(layer for layer, at in zip(layers, stage_of, strict=True) if at == stage))
        for stage in range(rank, count, 2)
    }
    stages = [pipelining.PipelineStage(part, stage, count, torch.device("cpu")) for stage, part in parts.items()]
    kind = getattr(pipelining, "Schedule" + PEERS[schedule])
    runner = kind(stages if "Interleaved" in kind.__name__ else stages[0], MICROBATCHES, loss_fn=model.loss)
    parameters = list(torch.nn.ModuleList(parts.values()).parameters())
    counted = [parameter for parameter in parameters if rank == 0 or parameter is not model.wte.weight]
    optimizer = torch.optim.AdamW(parameters)
    tokens = torch.randint(SIZES[name].vocabulary, (MICROBATCHES * ROWS, CONTEXT))

    def step() -> None:
        optimizer.zero_grad()
        runner.step(tokens) if rank == 0 else runner.step(target=tokens, return_outputs=False)
        dist.all_reduce(model.wte.weight.grad)
        square = torch.nn.utils.get_total_norm([parameter.grad for parameter in counted]).square()
        dist.all_reduce(square)
        torch.nn.utils.clip_grads_with_norm_(parameters, 1.0, square.sqrt())
        optimizer.step()

    step()
    seconds = statistics.median(seconds_of(step) for _ in range(STEPS[name]))
    if rank == 0:
        print("figure", seconds)
    dist.destroy_process_group()


def compare_speed(name: str, schedules: list[str]) -> None:
    tokens = MICROBATCHES * ROWS * CONTEXT
    job = *SIZES[name], MICROBATCHES, ROWS, CONTEXT, STEPS[name]
    alone = tokens / figure(1, PROGRAM, "1f1b", *job)
    print(f"\n{name + ', tokens per second':32}{'Rankwise':>10}{'PyTorch':>10}{'ratio':>8}{'ideal':>10}  stages")
    for schedule in schedules:
        text = output(2, PROGRAM, schedule, *job)
        idle, stages = re.findall(r"idle (\S+) stages (.*)", text)[0]
        ours = tokens / figure_in(text)
        stock = tokens / figure(2, __file__, name, "--rank-of", schedule, *stages.split())
        ideal = 2 * alone * (1 - float(idle))
        title = f"{schedule} (target 1)"
        print(f"{title:32}{ours:10.1f}{stock:10.1f}{ours / stock:8.2f}{ideal:10.1f}  {stages}", flush=True)


def compare_memory() -> None:
    """The weights are small, so that nearly all of the peak is activations."""
    counts = 4, 8, 16, 32
    print(f"\n{'Peak MB of rank 0, by microbatches':36}" + "".join(f"{count:8}" for count in counts))
    for schedule in PEERS:
        peaks = [figure(2, PROGRAM, schedule, *Size(256, 32, 4, 4), count, 4, CONTEXT) for count in counts]
        print(f"{schedule:36}" + "".join(f"{peak / 1e6:8.1f}" for peak in peaks), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["distilgpt2", "memory"], help=f"of {', '.join(SIZES)} and memory")
    parser.add_argument("--schedules", nargs="+", choices=PEERS, default=list(PEERS), help="to time; may repeat")
    parser.add_argument("--rank-of", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for part in options.parts:
        if options.rank_of:
            run_pytorch(part, options.rank_of[0], [int(stage) for stage in options.rank_of[1:]])
        elif part == "memory":
            compare_memory()
        else:
            compare_speed(part, options.schedules)


if __name__ == "__main__":
    main()
