"""Measure what `rankwise run` costs as a launcher, beside torchrun."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

from measuring import RANKWISE, memory_of, run, seconds_of

LAUNCHERS = {
    "rankwise": [RANKWISE, "run"],
    "torchrun": [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"],
}
REPEATS = {"rankwise": 9, "torchrun": 3}
GIGABYTE = 10**9

# Rank 1 notes the time and crashes. Its peers either sleep through it or lose their connection.
NATIVE_DEATH = '[ $RANK != 1 ] && exec sleep 60; ulimit -c 0; date +%s.%N > "$0"; kill -SEGV $$'
PYTHON_DEATH = """
import ctypes, resource, sys, time, torch, torch.distributed as dist
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 1:
    time.sleep(0.2)
    open(sys.argv[1], "w").write(str(time.time()))
    ctypes.string_at(0)
dist.all_reduce(torch.ones(1))
"""


def command_of(launcher: str, ranks: int, program: list[str]) -> list[str]:
    return [*LAUNCHERS[launcher], f"--nproc-per-node={ranks}", "--no-python", *program]


def after_death(launcher: str, program: list[str]) -> float:
    with tempfile.NamedTemporaryFile("r") as moment:
        run(command_of(launcher, 4, [*program, moment.name]), status=1)
        return time.time() - float(moment.read())


def compare(label: str, target: str, measure: Callable[[str], float], most_repeats: int = 9) -> None:
    medians = (
        statistics.median(measure(launcher) for _ in range(min(REPEATS[launcher], most_repeats)))
        for launcher in LAUNCHERS
    )
    print(f"{label:48}", *(f"{seconds * 1000:7.0f} ms" for seconds in medians), f"{target:>10}", flush=True)


def print_a_gigabyte(label: str, source: str) -> None:
    received = peak = 0
    start = time.perf_counter()
    command = command_of("rankwise", 1, ["sh", "-c", f"{source} | head -c {GIGABYTE}"])
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
        assert launcher.stdout is not None
        while chunk := launcher.stdout.read(1 << 24):
            received += len(chunk)
            peak = memory_of(launcher.pid, "VmHWM") or peak
    if launcher.returncode != 0 or received < GIGABYTE:
        sys.exit(f"{label}: exit status {launcher.returncode} after {received} bytes")
    print(f"{label:48} {(time.perf_counter() - start) * 1000:7.0f} ms, with a peak of {peak / 1e6:.0f} MB", flush=True)


def main() -> None:
    print(f"{'Medians':48}", *(f"{name:>10}" for name in [*LAUNCHERS, "target"]))
    compare("4 native ranks start and end", "50 ms", lambda name: seconds_of(run, command_of(name, 4, ["true"])))
    compare("64 native ranks start and end", "", lambda name: seconds_of(run, command_of(name, 64, ["true"])))
    compare("From a native crash to the end", "1000 ms", lambda name: after_death(name, ["sh", "-c", NATIVE_DEATH]))
    python = [sys.executable, "-c", PYTHON_DEATH]
    compare("From a crash among 4 Gloo ranks to the end", "1000 ms", lambda name: after_death(name, python), 3)
    print_a_gigabyte("A rank prints 1 GB in lines of 80 bytes", f"yes {'x' * 79}")
    print_a_gigabyte("A rank prints 1 GB in one line", "cat /dev/zero")


if __name__ == "__main__":
    main()
