"""Time remote calls between 2 ranks on one host, beside torch.distributed.rpc with its default transports.

A figure is the median of a run's synchronous calls, after as many to warm up, and then the median of the runs. The two
systems take turns. PyTorch is timed with a Python function and with a TorchScript one, and the faster of them counts.
"""

import argparse
import os
import statistics
import time
import warnings
from typing import NamedTuple

import torch
from measuring import ENVIRONMENT, ROOT
from torch.distributed import rpc
from training import figure

PROGRAM = ROOT / "build/rpc_bench"


class Case(NamedTuple):
    title: str
    function: str
    elements: int
    calls: int
    target: int


CASES = [
    Case("4 floats there and back", "echo", 4, 2000, 5),
    Case("64 MB there, 1 float back", "first", 2**24, 11, 1),
    Case("64 MB there and back", "echo", 2**24, 11, 1),
]


def echo(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def first(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[:1].clone()


def run_pytorch(case: Case) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    plain = {"echo": echo, "first": first}[case.function]
    functions = [plain, torch.jit.script(plain)]
    rank = int(os.environ["RANK"])
    rpc.init_rpc("caller" if rank == 0 else "callee", rank=rank, world_size=2)
    tensor = torch.rand(case.elements)

    def call(function: object) -> float:
        start = time.perf_counter()
        result = rpc.rpc_sync("callee", function, (tensor,))
        seconds = time.perf_counter() - start
        assert result.equal(tensor[: result.numel()])
        return seconds

    if rank == 0:
        runs = [[call(function) for _ in range(2 * case.calls)] for function in functions]
        print("figure", min(statistics.median(run[case.calls :]) for run in runs))
    rpc.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--rank-of", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank_of is not None:
        return run_pytorch(CASES[options.rank_of])
    ENVIRONMENT["TP_SOCKET_IFNAME"] = "lo"
    print(f"\n{'Microseconds for a call':44}{'Rankwise':>10}{'PyTorch':>10}{'ratio':>8}")
    for number, case in enumerate(CASES):
        commands = (PROGRAM, case.function, case.elements, case.calls), (__file__, "--rank-of", number)
        runs = [[figure(2, *command) for command in commands] for _ in range(options.runs)]
        ours, stock = (statistics.median(column) for column in zip(*runs, strict=True))
        title = f"{case.title} (target {case.target})"
        print(f"{title:44}{ours * 1e6:10.1f}{stock * 1e6:10.1f}{stock / ours:8.2f}", flush=True)


if __name__ == "__main__":
    main()
