"""Measure what a whole `rankwise check` costs.

parity      its time over that of the plain one-rank run plus the plain N-rank run, on the parity programs
distilgpt2  the same ratio for the distilgpt2 example (downloads the model)
growth      its time and private memory at ten times the parameters, and at up to 16 ranks
tracer      its time when the tracer redirects writes, over that with an overlay
"""

import argparse
import json
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from measuring import ENVIRONMENT, RANKWISE, ROOT, memory_of

PARITY = ROOT / "tests" / "programs" / "parity"
PARITY_TARGET = 1.5
DISTILGPT2_TARGET = 3.5
POLL_SECONDS = 0.01

# Label, width and ranks. The example's four blocks hold 48 x width^2 parameters.
MODEL_GROWTH = [("3M parameters, 2 ranks", 248, 2), ("30M parameters, 2 ranks", 784, 2)]
RANK_GROWTH = [(f"3M parameters, {ranks} ranks", 248, ranks) for ranks in (2, 4, 8, 16)]


class Cost(NamedTuple):
    seconds: float
    private_bytes: int  # The peak of the started process alone, without its children or mapped files.


def measure(command: list[str], status: int = 0, variables: dict[str, str] | None = None) -> Cost:
    """Stops the benchmark on any other exit status, since a run that ends early would look fast."""
    environment = ENVIRONMENT | (variables or {})
    peak = 0
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        with subprocess.Popen(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        ) as process:
            while process.poll() is None:
                peak = max(peak, memory_of(process.pid, "RssAnon"))
                time.sleep(POLL_SECONDS)
        seconds = time.perf_counter() - start
        if process.returncode != status:
            log.seek(0)
            sys.exit(f"{log.read()[-4000:]}\n{' '.join(command)}: exit status {process.returncode}, expected {status}")
    return Cost(seconds, peak)


def free_port() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def one_rank(program: list[str]) -> Cost:
    rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    return measure([sys.executable, *program], 0, rank | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()})


def many_ranks(program: list[str], ranks: int) -> Cost:
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return measure([*torchrun, "--master-addr=127.0.0.1", f"--master-port={free_port()}", *program])


def check(program: list[str], ranks: int, status: int = 0) -> Cost:
    return measure([RANKWISE, "check", "-n", str(ranks), *program], status)


def print_ratio_header() -> None:
    print(f"\n{'program':36} {'N':>2} {'1 rank':>9} {'N ranks':>9} {'check':>9} {'ratio':>6} {'target':>6}", flush=True)


def print_ratio(label: str, program: list[str], ranks: int, target: float, status: int = 0) -> float:
    one, many, checked = one_rank(program), many_ranks(program, ranks), check(program, ranks, status)
    ratio = checked.seconds / (one.seconds + many.seconds)
    times = " ".join(f"{cost.seconds:7.1f} s" for cost in (one, many, checked))
    print(f"{label:36} {ranks:2} {times} {ratio:6.2f} {target:6.1f}{'  over' if ratio > target else ''}", flush=True)
    return ratio


def parity(pattern: str) -> None:
    cases = [case for case in json.loads((PARITY / "cases.json").read_text()) if re.search(pattern, case["id"])]
    if not cases:
        sys.exit(f"No case in {PARITY / 'cases.json'} matches {pattern!r}.")
    programs = [[str(PARITY / case["script"]), *case["args"]] for case in cases]
    one_rank(programs[0])  # Otherwise the first plain run alone would pay for reading PyTorch from disk.
    print_ratio_header()
    ratios = [
        print_ratio(case["id"], program, case["ranks"], PARITY_TARGET, status=int(case["expect"] != "match"))
        for case, program in zip(cases, programs, strict=True)
    ]
    print(f"median ratio {statistics.median(ratios):.2f}, worst {max(ratios):.2f}, target {PARITY_TARGET}")


def distilgpt2() -> None:
    script = str(ROOT / "examples" / "finetune_distilgpt2.py")
    one_rank([script, "--steps", "0"])  # Keeps the download out of the timings.
    print_ratio_header()
    print_ratio("distilgpt2", [script, "--steps", "3"], 2, DISTILGPT2_TARGET)


def growth() -> None:
    for series in (MODEL_GROWTH, RANK_GROWTH):
        print(f"\n{'examples/gpt.py':28} {'check':>9} {'growth':>7} {'private memory':>15} {'growth':>7}", flush=True)
        first = None
        for label, width, ranks in series:
            cost = check([str(ROOT / "examples" / "gpt.py"), "--layers", "4", "--width", str(width)], ranks)
            first = first or cost
            print(
                f"{label:28} {cost.seconds:7.1f} s {cost.seconds / first.seconds:6.1f}x "
                f"{cost.private_bytes / 1e6:12.1f} MB {cost.private_bytes / first.private_bytes:6.1f}x",
                flush=True,
            )


def tracer() -> None:
    program = str(ROOT / "examples" / "gpt.py")
    print(f"\n{'examples/gpt.py':28} {'overlay':>9} {'tracer':>9} {'ratio':>6}", flush=True)
    for launcher in (["-n", "2"], [str(Path(RANKWISE).with_name("torchrun")), "--nproc-per-node=2"]):
        overlay, traced = (
            measure([RANKWISE, "check", *launcher, program], 0, {"RANKWISE_NO_SANDBOX": value}).seconds
            for value in "01"
        )
        label = f"{Path(launcher[0]).name} {launcher[1]}"
        print(f"{label:28} {overlay:7.1f} s {traced:7.1f} s {traced / overlay:6.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="the sections to run (default: all)")
    parser.add_argument("--cases", default="", metavar="PATTERN", help="a regular expression for the parity cases' ids")
    args = parser.parse_args()
    sections = {"parity": lambda: parity(args.cases), "distilgpt2": distilgpt2, "growth": growth, "tracer": tracer}
    for name in args.sections:
        if name not in sections:
            parser.error(f"the sections are {', '.join(sections)}; got {name!r}")
    for name, section in sections.items():
        if name in args.sections or not args.sections:
            section()


if __name__ == "__main__":
    main()
