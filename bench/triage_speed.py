"""Measure how fast `rankwise triage` reads long logs, and in how much memory, beside cat and grep."""

import gzip
import json
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from measuring import RANKWISE, memory_of, run, seconds_of

MEGABYTE = 10**6
SIZE = 500 * MEGABYTE
REPEATS = 3
COLUMNS = ["cat", "grep -c", "triage", "peak MB"]

FAILURE = """
[rank2]: Traceback (most recent call last):
[rank2]:   File "/job/train.py", line 73, in step
[rank2]:     return LABELS[name]
[rank2]: KeyError: 'heron'
[rank0]: Traceback (most recent call last):
[rank0]:   File "/job/train.py", line 80, in step
[rank0]:     dist.all_reduce(loss)
[rank0]: RuntimeError: [pair.cc:547] Connection closed by peer [127.0.0.1]:4211
"""


def training_step(step: int) -> str:
    clock = f"05:{step // 60 % 60:02}:{step % 60:02}"
    messages = [
        f"[rank{rank}]: 2026-01-05 {clock},{random.randrange(1000):03} INFO step {step} loss {random.random():.4f} "
        f"grad_norm {random.random() * 3:.3f} lr 3.0e-04 error_rate {random.random():.2f} tokens/s {40000 + step}"
        for rank in range(8)
    ]
    if step % 50 == 0:
        messages += [
            f"[rank3]:W0105 {clock}.123000 4242 torch/_dynamo/convert_frame.py:1016] hit config.recompile_limit (8)",
            "[rank3]: /job/train.py:61: UserWarning: the timeout of the data loader is deprecated",
            "node1:4242:4300 [3] NCCL INFO Channel 00/0 : 3[3] -> 4[4] via P2P/CUMEM",
        ]
    return "".join(f"2026-01-05T{clock}.{random.randrange(10**7):07}Z {message}\n" for message in messages)


def colourful_step(step: int) -> str:
    bars = "".join(
        f"\rEpoch {step}: {done * 10:3}%|\x1b[32m{'█' * done * 3:30}\x1b[0m| {done}/10 "
        f"[00:0{done}<00:0{10 - done}, 1.00it/s, loss={random.random():.3f}]"
        for done in range(1, 10)
    )
    lines = "".join(
        f"[rank{rank}]: \x1b[31mstep: {step:5}  \x1b[32mloss: {random.random():7.4f}  \x1b[33mmemory: 41.20GiB(52.1%)  "
        f"\x1b[34mtps: {40000 + step:,}  \x1b[35mmfu: {random.random() * 50:.2f}%\x1b[39m\r\n"
        for rank in range(8)
    )
    return f"{bars}\r\n{lines}"


def block_of(step: Callable[[int], str]) -> bytes:
    return "".join(step(number) for number in range(1000)).encode()


def write_log(file: Path, block: bytes, size: int, encode: Callable[[bytes], bytes]) -> int:
    """Returns the size of the text, which is that of the file unless it is compressed."""
    encoded = encode(block)
    with file.open("wb") as log:
        for _ in range(size // len(block)):
            log.write(encoded)
        log.write(encode(FAILURE.encode()))
    return size // len(block) * len(block)


def time_command(command: list[str], output: Path, status: int) -> float:
    with output.open("wb") as sink:
        return seconds_of(run, command, status, stdout=sink)


def peak_memory(log: Path) -> int:
    """Read while the command waits for the end of its input, since a child's rusage counts its parent's pages too."""
    with subprocess.Popen([RANKWISE, "triage"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as triage:
        subprocess.run(["cat", log], stdout=triage.stdin, check=True)
        peak = memory_of(triage.pid, "VmHWM")
    assert peak > 0
    return peak


def measure(label: str, block: bytes, size: int = SIZE, encode: Callable[[bytes], bytes] = bytes) -> None:
    with tempfile.TemporaryDirectory() as folder:
        log, output = Path(folder, "job.log"), Path(folder, "output")
        size = write_log(log, block, size, encode)
        cat, grep = ("cat", "grep") if encode is bytes else ("zcat", "zgrep")
        runs = [
            ([cat, str(log)], Path("/dev/null"), 0),
            ([grep, "-c", "Traceback", str(log)], output, 0),  # With /dev/null, grep stops at the first match.
            ([RANKWISE, "triage", "--json", "-", str(log)], output, 1),
        ]
        speeds = [size / MEGABYTE / statistics.median(time_command(*each) for _ in range(REPEATS)) for each in runs]
        first = json.loads(output.read_text())["first"]
        if (first["cause"], first["ranks"]) != ("exception", [2]):
            sys.exit(f"{label}: the failure at the end of the log was misread as {first}")
        figures = [f"{speed:8.0f}" for speed in speeds]
        print(f"{label:44} {size / MEGABYTE:5.0f}", *figures, f"{peak_memory(log) / MEGABYTE:8.1f}", flush=True)


def main() -> None:
    random.seed(0)
    training = block_of(training_step)
    print(f"{'MB/s of text, medians; the target is 300':44} {'MB':>5}", *(f"{name:>8}" for name in COLUMNS))
    measure("CI timestamps and rank prefixes", training)
    measure("The same, a tenth as long", training, SIZE // 10)
    measure("The same, in gzip", training, SIZE // 5, gzip.compress)
    measure("Colours and progress bars", block_of(colourful_step))
    measure("One line", b"x" * MEGABYTE, 100 * MEGABYTE)


if __name__ == "__main__":
    main()
