"""Add our diagnosis to PyTorch's failed comparisons, and note them for --rankwise-explain. PyTorch still decides."""

from __future__ import annotations

import os
import sys
import time

from rankwise._launch.imports import after_import

TYPE_CHECKING = False  # Every Python process that a test starts imports this module.
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

    from torch import Tensor

NOTES = "RANKWISE_EXPLAIN"
RERUN = "RANKWISE_EXPLAIN_RERUN"
# How long to wait for a result that lands after it was compared.
LATE_SECONDS = 1.0

_is_armed = False


def note(kind: str, cause: str, summary: str, details: list[list[str]], ranks: list[int], source: str = "") -> None:
    """src/testing/multirank/explanation.cpp reads these lines."""
    import json

    fields = {"kind": kind, "cause": cause, "summary": summary, "details": details, "ranks": ranks, "source": source}
    line = json.dumps(fields | {"pid": os.getpid(), "is_rerun": RERUN in os.environ}, ensure_ascii=False)
    with open(os.environ[NOTES], "ab", buffering=0) as file:
        file.write(line.encode("utf-8", "replace") + b"\n")


def _is_expected() -> bool:
    import traceback

    return any(frame.f_code.co_name == "assertNotEqual" for frame, _ in traceback.walk_stack(sys._getframe()))


def _diagnose(actual: Tensor, expected: Tensor, rtol: float, atol: float, equal_nan: bool) -> list[list[str]]:
    """The lines of the diagnosis, each a label and a text. The first gives the cause."""
    from rankwise._linked import _comparer

    def compare() -> str:
        fields = _comparer.compare_values(actual, expected, rtol, atol, equal_nan, "", False)
        return "" if fields is None else str(fields["message"])

    started, message = time.monotonic(), compare()
    while message and compare() == message and time.monotonic() < started + LATE_SECONDS:
        time.sleep(LATE_SECONDS / 10)
    if not message or compare() != message:
        seconds = time.monotonic() - started
        summary = f"a tensor changed within {seconds + 0.05:.1f} s after it was compared, so its result landed late"
        return [["cause", f"race: {summary}"], ["advice", "wait for the transfer, stream or thread that writes it"]]
    return [line.split(maxsplit=1) for line in message.rpartition("\n\n")[2].splitlines()]


def _explain(failure: Any, actual: Tensor, expected: Tensor, rtol: float, atol: float, equal_nan: bool) -> None:
    from rankwise._linked import _comparer
    from rankwise._record import sources
    from rankwise._record.tensors import local_data
    from rankwise._record.trace import rank_and_world

    first, second = local_data(actual), local_data(expected)
    if NOTES not in os.environ or first is None or second is None or first.shape != second.shape or _is_expected():
        return
    if not (_comparer.is_readable(first) and _comparer.is_readable(second)):
        return
    # The elements that differ may lie on another rank.
    is_sharded = first.shape != actual.shape
    if is_sharded and _comparer.compare_values(first, second, rtol, atol, equal_nan, "", False) is None:
        return
    lines = _diagnose(first, second, rtol, atol, equal_nan)
    failure.msg += "\n\n" + "\n".join(f"  {label:9} {text}" for label, text in lines)
    cause, _, summary = lines[0][1].partition(": ")
    rank, world = rank_and_world()
    note("comparison", cause, summary, lines[1:], [rank] if world > 1 else [], sources.own_line())


def _install(comparison: ModuleType) -> None:
    compare_tensors, compare_numbers = (
        comparison.TensorLikePair._compare_regular_values_close,
        comparison.NumberPair.compare,
    )

    def tensors(self: Any, actual: Tensor, expected: Tensor, **options: Any) -> None:
        try:
            compare_tensors(self, actual, expected, **options)
        except comparison.ErrorMeta as failure:
            _explain(failure, actual, expected, options["rtol"], options["atol"], options["equal_nan"])
            raise

    def numbers(self: Any) -> None:
        try:
            compare_numbers(self)
        except comparison.ErrorMeta as failure:
            if isinstance(self.actual, float) and isinstance(self.expected, float):
                pair = comparison.torch.tensor(
                    [self.actual, self.expected], dtype=comparison.torch.float64, device="cpu"
                )
                # Numbers that float32 holds exactly have come from Tensor.item().
                actual, expected = pair.float() if pair.float().double().equal(pair) else pair
                _explain(failure, actual, expected, self.rtol, self.atol, self.equal_nan)
            raise

    comparison.TensorLikePair._compare_regular_values_close, comparison.NumberPair.compare = tensors, numbers


def arm() -> None:
    global _is_armed
    if not _is_armed:
        _is_armed = True
        after_import("torch.testing._comparison", _install)
