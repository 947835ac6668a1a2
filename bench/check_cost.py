"""Measure what a whole `rankwise check` costs.

parity      its time over that of the plain one-rank run plus the plain N-rank run, on the parity programs
distilgpt2  the same ratio for the distilgpt2 example (downloads the model), its disk, and the ranks' peak memory
billion     the same for 1.1 billion parameters, and with a planted error (needs 16 GB of memory)
growth      its time, private memory and disk at ten times the parameters, and at up to 16 ranks
tracer      its time when the tracer redirects writes, over that with an overlay
"""

import argparse
import contextlib
import json
import re
import socket
import stat
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from measuring import ENVIRONMENT, RANKWISE, ROOT, memory_of

PARITY = ROOT / "tests" / "programs" / "parity"
TIME_TARGET = 1.5
MEMORY_TARGET = 1.1
POLL_SECONDS = 0.01
RANK_POLL_SECONDS = 0.25

# Label, width and ranks. The example's four blocks hold 48 x width^2 parameters.
MODEL_GROWTH = [("3M parameters, 2 ranks", 248, 2), ("30M parameters, 2 ranks", 784, 2)]
RANK_GROWTH = [(f"3M parameters, {ranks} ranks", 248, ranks) for ranks in (2, 4, 8, 16)]


class Cost(NamedTuple):
    seconds: float
    private_bytes: int  # The peak of the started process alone, without its children or mapped files.
    peaks: dict[str, int]  # The largest peak of a descendant, by the check's run that it belongs to, or else "".
    disk_bytes: int  # Of what it has left in its folder.
    output: str


def note_peaks(pid: int, runs: dict[int, str], peaks: dict[int, int]) -> None:
    """A rank of a check is known by the log that it writes. It may read those of other runs."""
    with contextlib.suppress(OSError):
        peaks[pid] = max(peaks.get(pid, 0), memory_of(pid, "VmHWM"))
        for file in () if pid in runs else Path(f"/proc/{pid}/fd").iterdir():
            if (target := file.readlink()).match("rank-*-of-*.jsonl") and file.lstat().st_mode & stat.S_IWUSR:
                runs[pid] = target.parent.name
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                note_peaks(int(child), runs, peaks)


def disk_of(folder: str) -> int:
    """A file with several links counts once."""
    return sum({file.st_ino: file.st_blocks * 512 for file in map(Path.lstat, Path(folder).rglob("*"))}.values())


def measure(command: list[str], status: int = 0, variables: dict[str, str] | None = None) -> Cost:
    """Stops the benchmark on any other exit status, since a run that ends early would look fast."""
    environment = ENVIRONMENT | (variables or {})
    peak, noted = 0, 0.0
    runs: dict[int, str] = {}
    peaks: dict[int, int] = {}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        with subprocess.Popen(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        ) as process:
            while process.poll() is None:
                peak = max(peak, memory_of(process.pid, "RssAnon"))
                if time.perf_counter() > noted + RANK_POLL_SECONDS:
                    note_peaks(process.pid, runs, peaks)
                    noted = time.perf_counter()
                time.sleep(POLL_SECONDS)
        seconds = time.perf_counter() - start
        log.seek(0)
        if process.returncode != status:
            sys.exit(f"{log.read()[-4000:]}\n{' '.join(command)}: exit status {process.returncode}, expected {status}")
        by_run = {runs.get(pid, ""): peaks[pid] for pid in sorted(peaks, key=peaks.__getitem__)}
        return Cost(seconds, peak, by_run, disk_of(folder), log.read())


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
    return measure([RANKWISE, "check", "--out", "out", "-n", str(ranks), *program], status)


def print_ratio_header() -> None:
    print(f"\n{'program':36} {'N':>2} {'1 rank':>9} {'N ranks':>9} {'check':>9} {'ratio':>6} {'target':>6}", flush=True)


def print_ratio(label: str, program: list[str], ranks: int, status: int = 0, disk_target: float = 0) -> float:
    one, many, checked = one_rank(program), many_ranks(program, ranks), check(program, ranks, status)
    ratio = checked.seconds / (one.seconds + many.seconds)
    times = " ".join(f"{cost.seconds:7.1f} s" for cost in (one, many, checked))
    print(f"{label:36} {ranks:2} {times} {ratio:6.2f} {TIME_TARGET:6.1f}{'  over' * (ratio > TIME_TARGET)}", flush=True)
    if disk_target:
        print(f"  disk {checked.disk_bytes / 1e6:.0f} MB, target {disk_target / 1e6:.0f} MB")
        for run, plain in (("actual", many), ("reference", one), ("noise-1", one)):
            peak, plain_peak = checked.peaks[run], plain.peaks[""]
            sizes = f"{peak / 1e6:.0f} MB over {plain_peak / 1e6:.0f} MB"
            print(
                f"  a rank's peak memory in {run}: {sizes} = {peak / plain_peak:.2f}, target {MEMORY_TARGET}",
                flush=True,
            )
    return ratio


def parity(pattern: str) -> None:
    cases = [case for case in json.loads((PARITY / "cases.json").read_text()) if re.search(pattern, case["id"])]
    if not cases:
        sys.exit(f"No case in {PARITY / 'cases.json'} matches {pattern!r}.")
    programs = [[str(PARITY / case["script"]), *case["args"]] for case in cases]
    one_rank(programs[0])  # Otherwise the first plain run alone would pay for reading PyTorch from disk.
    print_ratio_header()
    ratios = [
        print_ratio(case["id"], program, case["ranks"], status=int(case["expect"] != "match"))
        for case, program in zip(cases, programs, strict=True)
    ]
    print(f"median ratio {statistics.median(ratios):.2f}, worst {max(ratios):.2f}, target {TIME_TARGET}")


def distilgpt2() -> None:
    script = str(ROOT / "examples" / "finetune_distilgpt2.py")
    one_rank([script, "--steps", "0"])  # Keeps the download out of the timings.
    print_ratio_header()
    print_ratio("distilgpt2", [script, "--steps", "3"], 2, disk_target=100e6)


def billion() -> None:
    script = str(ROOT / "bench" / "billion.py")
    print_ratio_header()
    print_ratio("1.1 billion parameters", [script], 2, disk_target=500e6)
    planted = check([script, "--bug"], 2, status=1)
    print(f"  with a planted error: {planted.seconds:.0f} s, disk {planted.disk_bytes / 1e6:.0f} MB\n{planted.output}")


def growth() -> None:
    for series in (MODEL_GROWTH, RANK_GROWTH):
        print(f"\n{'examples/gpt.py':28} {'check':>9} {'growth':>7} {'private memory':>15}  growth      disk growth")
        first = None
        for label, width, ranks in series:
            cost = check([str(ROOT / "examples" / "gpt.py"), "--layers", "4", "--width", str(width)], ranks)
            first = first or cost
            print(
                f"{label:28} {cost.seconds:7.1f} s {cost.seconds / first.seconds:6.1f}x "
                f"{cost.private_bytes / 1e6:12.1f} MB {cost.private_bytes / first.private_bytes:6.1f}x "
                f"{cost.disk_bytes / 1e6:6.1f} MB {cost.disk_bytes / first.disk_bytes:5.1f}x",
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
    sections = {"parity": lambda: parity(args.cases)} | {
        each.__name__: each for each in (distilgpt2, billion, growth, tracer)
    }
    for name in args.sections:
        if name not in sections:
            parser.error(f"the sections are {', '.join(sections)}; got {name!r}")
    for name, section in sections.items():
        if name in args.sections or not args.sections:
            section()


if __name__ == "__main__":
    main()
