"""Check the correct parity programs under other seeds, and count the alarms. Exits 1 if there is any."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

SUITE = Path(__file__).resolve().parents[1] / "tests" / "programs" / "parity"
RANKWISE = Path(sys.executable).with_name("rankwise")


def reseeded(seed: int, folder: Path) -> Path:
    """A copy of the suite in which the weights and the data come from other seeds."""
    copy = Path(shutil.copytree(SUITE, folder / f"seed-{seed}"))
    for script in copy.glob("*.py"):
        script.write_text(re.sub(r"manual_seed\(([^()]*)\)", rf"manual_seed((\1) + {7919 * seed})", script.read_text()))
    return copy


def check(suite: Path, case: dict[str, Any], keep: Path | None) -> bool:
    out = ["--out", str(keep / f"{case['id']}-{suite.name}")] if keep else []
    command = [RANKWISE, "check", "-n", str(case["ranks"]), "--json", "-", *out, suite / case["script"], *case["args"]]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    if done.returncode != 0:
        print(f"{case['id']}, {suite.name}:\n{done.stderr}", flush=True)
    return done.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--cases", default="", help="a regular expression for the cases' ids")
    parser.add_argument("--keep", type=Path, help="a folder for the traces")
    args = parser.parse_args()
    cases = json.loads((SUITE / "cases.json").read_text())
    correct = [case for case in cases if case["expect"] == "match" and re.search(args.cases, case["id"])]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        suites = [reseeded(seed, Path(folder)) for seed in range(1, args.seeds + 1)]
        checks = [pool.submit(check, suite, case, args.keep) for suite in suites for case in correct]
        quiet = sum(future.result() for future in checks)
    print(f"{quiet} of {len(checks)} checks were quiet")
    sys.exit(0 if checks and quiet == len(checks) else 1)


if __name__ == "__main__":
    main()
