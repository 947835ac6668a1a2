"""Time `rankwise.assert_close` beside `torch.testing.assert_close`, and beside merely reading both tensors."""

import argparse
import contextlib
import ctypes
import os
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import rankwise
import torch
from measuring import memory_of, seconds_of
from torch import Tensor

DTYPES = ("float32", "bfloat16", "float16")
THREADS = min(len(os.sched_getaffinity(0)), 32)  # As many as the comparison starts.
SMALL = 160
MEGABYTE = 1e6

LIBC = ctypes.CDLL(None)
LIBC.memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


def read_both(pool: ThreadPoolExecutor, left: Tensor, right: Tensor) -> None:
    """libc's vectorised memcmp on equal tensors loads every byte and does next to nothing with it."""
    ends = [left.nbytes * part // THREADS for part in range(THREADS + 1)]

    def differs(part: int) -> int:
        return LIBC.memcmp(left.data_ptr() + ends[part], right.data_ptr() + ends[part], ends[part + 1] - ends[part])

    if any(list(pool.map(differs, range(THREADS)))):
        raise SystemExit("memcmp stopped early, so it did not read both tensors")


def decide(function: Callable[..., None], actual: Tensor, expected: Tensor, close: bool) -> None:
    """Stops the benchmark on a wrong verdict, which could look fast."""
    passed = False
    with contextlib.suppress(AssertionError):
        function(actual, expected)
        passed = True
    if passed != close:
        raise SystemExit(f"{function.__module__} {'passed' if passed else 'failed'} tensors that it should not have")


def seconds_and_extra_bytes(work: Callable[[], None]) -> tuple[float, int]:
    LIBC.malloc_trim(0)  # Memory that was freed earlier must not be reused uncounted.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = memory_of("self", "VmRSS")
    return seconds_of(work), memory_of("self", "VmHWM") - before


def cases(expected: Tensor) -> Iterator[tuple[str, Tensor, bool]]:
    yield "pass, equal", expected.clone(), True
    close = torch.nextafter(expected, torch.zeros_like(expected))
    yield "pass, all unequal", close, True
    yield "pass, transposed", close.t().contiguous().t(), True
    close[len(close) // 2, 1] += 1
    yield "fail, one element", close, False
    yield "fail, all elements", expected + 1 + torch.rand_like(expected), False


def time_large(dtype: str, side: int, repeats: int) -> None:
    expected = torch.randn(side, side, dtype=getattr(torch, dtype))
    with ThreadPoolExecutor(THREADS) as pool:
        read = partial(read_both, pool, expected.clone(), expected)
        for name, actual, close in cases(expected):
            ours = partial(decide, rankwise.assert_close, actual, expected, close)
            stock = partial(decide, torch.testing.assert_close, actual, expected, close)
            _, our_bytes = seconds_and_extra_bytes(ours)
            # In turns, so that a change in the machine's load falls on both.
            turns = [(seconds_of(ours), seconds_of(read)) for _ in range(repeats)]
            our_time, read_time = map(min, zip(*turns, strict=True))
            stock_time, stock_bytes = seconds_and_extra_bytes(stock)
            stock_time = min(stock_time, seconds_of(stock))
            print(
                f"{dtype:9} {name:19} {our_time * 1e3:8.1f} {stock_time * 1e3:8.0f} {read_time * 1e3:7.1f}"
                f" {stock_time / our_time:10.1f} {our_time / read_time:9.2f}"
                f" {our_bytes / MEGABYTE:7.1f} {stock_bytes / MEGABYTE:8.0f}",
                flush=True,
            )


def time_small() -> None:
    expected = torch.randn(SMALL)
    actual = torch.nextafter(expected, torch.zeros_like(expected))
    ours, stock = (
        min(timeit.repeat(partial(function, actual, expected), number=1000, repeat=7)) * 1e3
        for function in (rankwise.assert_close, torch.testing.assert_close)
    )
    print(f"{SMALL} float32 elements, passing: {ours:.2f} us, torch {stock:.1f} us, torch/ours {stock / ours:.1f}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=8192, help="of the square tensors; the default gives 64M elements")
    parser.add_argument("--repeats", type=int, default=9, help="the best counts; torch gets two")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(THREADS)
    time_small()
    print(f"{arguments.side} x {arguments.side} elements, {THREADS} threads; MB is the peak extra memory")
    print(f"{'':29} {'ours ms':>8} torch ms read ms torch/ours ours/read ours MB torch MB")
    for dtype in arguments.dtypes:
        time_large(dtype, arguments.side, arguments.repeats)


if __name__ == "__main__":
    main()
