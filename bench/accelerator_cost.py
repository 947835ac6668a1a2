"""Time a check, `run --watch` and `assert_close` on a GPU, each beside its plain counterpart."""

import contextlib
import re
import statistics
from collections.abc import Callable

import rankwise
import torch
from check_cost import print_ratio, print_ratio_header
from measuring import RANKWISE, ROOT, run, seconds_of

PROGRAM = str(ROOT / "bench" / "accelerator_training.py")
CHECK_TARGET = 3.5
WATCHED_STEPS = 30


def time_watching() -> None:
    def step_under(*options: str) -> float:
        output = run([RANKWISE, "run", "-n", 2, *options, PROGRAM, WATCHED_STEPS])
        return float(re.findall(r"step (\S+)", output)[0])

    plain, watched = step_under(), step_under("--watch")
    print(f"\na step under run {plain * 1e3:.1f} ms, with --watch {watched * 1e3:.1f} ms: {watched / plain:.2f} times")


def time_comparison(function: Callable[..., None], actual: torch.Tensor, expected: torch.Tensor, close: bool) -> float:
    def compare() -> None:
        with contextlib.nullcontext() if close else contextlib.suppress(AssertionError):
            function(actual, expected)
            if not close:
                raise SystemExit(f"{function.__module__} passed tensors that differ")

    return statistics.median(seconds_of(compare) for _ in range(21 if close else 3))


def time_assert_close() -> None:
    print(f"\n{'assert_close, float32':32} {'PyTorch':>12} {'Rankwise':>12} {'ratio':>7}")
    for count in (1 << 10, 1 << 20, 1 << 26):
        expected = torch.randn(count, device="cuda")
        actual = torch.nextafter(expected, torch.zeros_like(expected))
        for close in (True, False):
            actual[count // 2] += not close
            theirs, ours = (
                time_comparison(each.assert_close, actual, expected, close) for each in (torch.testing, rankwise)
            )
            label = f"{count} elements, {'pass' if close else 'fail'}"
            print(f"{label:32} {theirs * 1e3:9.3f} ms {ours * 1e3:9.3f} ms {ours / theirs:7.2f}", flush=True)


def main() -> None:
    print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    time_assert_close()
    time_watching()
    print_ratio_header()
    print_ratio("GPT-2 of 24M parameters", [PROGRAM, "3"], 2, CHECK_TARGET)


if __name__ == "__main__":
    main()
