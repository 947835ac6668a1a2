"""`assert_close` and `compare`."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from torch.testing._comparison import ErrorMeta, not_close_error_metas

from rankwise._testing import shards
from rankwise._testing.pairs import PAIR_TYPES, Mismatch

# isort: split
# Imported after torch, which loads the libraries that the extension links.
from rankwise._linked._comparer import compare_plain


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class CompareResult:
    """What `compare` found. True when the inputs are close, and then only `count` is filled in.

    Otherwise it describes the first item that differs. A figure that does not apply to it is None.
    """

    close: bool
    message: str = ""
    """The text that `assert_close` would raise."""
    cause: str | None = None
    """One word, such as "attributes", "scale" or "race". Later versions may add words."""
    path: tuple[Any, ...] = ()
    """The keys, indices and field names that lead to the item."""
    count: int = 0
    mismatched: int = 0
    max_abs_diff: float | None = None
    max_abs_index: tuple[int, ...] | None = None
    max_rel_diff: float | None = None
    max_rel_index: tuple[int, ...] | None = None
    error: float | None = None
    """The norm of the finite differences, divided by the norm of `expected`."""
    passing_atol: float | None = None
    """An `atol` with which the item passes, with `rtol` unchanged. `passing_rtol` is the same for `rtol`."""
    passing_rtol: float | None = None

    def __bool__(self) -> bool:
        return self.close


def _message_of(failure: ErrorMeta) -> str:
    """PyTorch's whole message, including the item's path, followed by the diagnosis."""
    diagnosis = failure.diagnosis if isinstance(failure, Mismatch) else ""
    return f"{failure.to_error()}\n\n{diagnosis}" if diagnosis else str(failure.to_error())


def _first_failure(arguments: dict[str, Any], fields: Any, counts: list[int]) -> ErrorMeta | None:
    """Takes the caller's arguments and the fast path's result. Raises, as PyTorch does, if the inputs do not pair."""
    __tracebackhide__ = True
    if fields is not NotImplemented:
        return Mismatch.of_values(fields)
    whole = arguments["actual"]
    actual, expected = shards.unwrap(whole, arguments["expected"])
    options = {name: arguments[name] for name in _OPTION_NAMES}
    failures = not_close_error_metas(actual, expected, pair_types=PAIR_TYPES, counts=counts, **options)
    if not failures:
        return None
    first = failures[0]
    # The failures' tracebacks refer to these frames, and that cycle would keep the tensors alive.
    failures.clear()
    first.__traceback__ = first.__context__ = None
    if actual is not whole and isinstance(first, Mismatch):
        first.add_line(shards.describe_shard(whole))
    return first


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """`torch.testing.assert_close`, with its arguments, decisions and exceptions, and a diagnosis below its message.

    As with PyTorch, every rank of a mesh must make the call when sharded DTensors are inside a container.
    """
    __tracebackhide__ = True
    fields = compare_plain(actual, expected, allow_subclasses, rtol, atol, equal_nan, check_stride)
    if fields is None:
        return
    failure = _first_failure(locals(), fields, [])
    if failure is not None:
        message = _message_of(failure)
        raise failure.type(msg if isinstance(msg, str) else msg(message) if callable(msg) else message)


def compare(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
) -> CompareResult:
    """As `assert_close`, but returns a false result where that raises AssertionError. Other exceptions are the same."""
    __tracebackhide__ = True
    fields = compare_plain(actual, expected, allow_subclasses, rtol, atol, equal_nan, check_stride)
    if fields is None:
        return CompareResult(close=True, count=actual.numel())
    counts: list[int] = []
    try:
        failure = _first_failure(locals(), fields, counts)
    except AssertionError as error:
        # The error's context is PyTorch's ErrorMeta, which holds the path. Errors about DTensors have no context.
        unpaired = error.__context__
        if isinstance(unpaired, ErrorMeta):
            return CompareResult(close=False, message=str(error), cause="structure", path=unpaired.id)
        return CompareResult(close=False, message=str(error), cause="attributes")
    if failure is None:
        return CompareResult(close=True, count=sum(counts))
    if failure.type is not AssertionError:
        raise failure.to_error()
    fields = failure.fields if isinstance(failure, Mismatch) else {"cause": "values"}
    return CompareResult(close=False, message=_message_of(failure), path=failure.id, **fields)


_OPTION_NAMES = inspect.getfullargspec(compare).kwonlyargs
