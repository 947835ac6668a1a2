"""Time 20 training steps of distilgpt2: plain, under `rankwise ops`, and with every call judged.

Only the steps are timed, since imports and loading would flatter the ratio. Any alarm stops the benchmark.
"""

import re
import sys

from measuring import RANKWISE, ROOT, run

PROGRAM = [ROOT / "bench" / "operator_models.py", "distilgpt2", "--steps", 20]
TARGETS = {"ops": 3, "ops --every-call": 10}


def seconds_under(*command: str) -> float:
    return float(re.findall(r"seconds ([\d.]+)", run([*command, *PROGRAM]))[-1])


def main() -> None:
    plain = seconds_under(sys.executable)
    print(f"{'plain':18} {plain:7.1f} s", flush=True)
    for mode, target in TARGETS.items():
        seconds = seconds_under(RANKWISE, *mode.split(), "--strict")
        verdict = "" if seconds <= target * plain else "  over"
        print(f"{mode:18} {seconds:7.1f} s  {seconds / plain:5.2f} times, target {target}{verdict}", flush=True)


if __name__ == "__main__":
    main()
