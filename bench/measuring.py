"""What the benchmarks share: where the programs are, how to run them, and how to read their time and memory."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RANKWISE = str(Path(sys.executable).with_name("rankwise"))
ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}


def run(command: Sequence[object], status: int = 0, **options: Any) -> str:
    """Returns the output. Stops the benchmark on any other exit status, since a run that ends early would look fast."""
    words = list(map(str, command))
    defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": ENVIRONMENT}
    done = subprocess.run(words, text=True, **defaults | options)
    if done.returncode != status:
        tail = (done.stdout or "")[-4000:] + done.stderr[-4000:]
        sys.exit(f"{tail}\n{' '.join(words)}: exit status {done.returncode}, expected {status}")
    return done.stdout


def seconds_of(work: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    work(*args, **kwargs)
    return time.perf_counter() - start


def memory_of(pid: int | str, field: str) -> int:
    """The bytes in a field of a process's status, such as VmHWM. 0 once the process has ended."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0
