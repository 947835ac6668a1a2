"""PyTorch's comparison pairs, with values compared in C++. The installed PyTorch makes every other decision."""

import math
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.testing import _comparison
from torch.testing._comparison import ErrorMeta

from rankwise._linked import _comparer
from rankwise._testing import shards

Identifier = str | Callable[[str], str] | None


class Mismatch(ErrorMeta):
    """A failure with the fields of a CompareResult, and the text to put below PyTorch's."""

    def __init__(self, header: str, fields: dict[str, Any], diagnosis: str = "", id: tuple[Any, ...] = ()) -> None:
        super().__init__(AssertionError, header, id=id)
        self.fields = fields
        self.diagnosis = diagnosis

    @classmethod
    def of_values(cls, fields: dict[str, Any], id: tuple[Any, ...] = ()) -> "Mismatch":
        header, _, diagnosis = fields.pop("message").rpartition("\n\n")
        return cls(header, fields, diagnosis, id)

    def add_line(self, line: str) -> None:
        self.diagnosis = f"{self.diagnosis}\n{line}" if self.diagnosis else line


def _wait_if_async(tensor: Tensor) -> Tensor:
    pending = getattr(sys.modules.get("torch.distributed._functional_collectives"), "AsyncCollectiveTensor", None)
    return tensor.trigger_wait() if type(tensor) is pending else tensor  # type: ignore[attr-defined]


def _is_readable(tensor: Tensor) -> bool:
    """A subclass that redefines operators may redefine closeness, so it is left to PyTorch."""
    hook = type(tensor).__torch_function__
    inherited = getattr(hook, "__func__", None) is Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
    return (inherited or hook is torch._C._disabled_torch_function_impl) and _comparer.is_readable(tensor)


class _Counted(_comparison.Pair):
    """Appends the number of elements that passed to the caller's `counts`, and gives each failure a cause."""

    def __init__(self, actual: Any, expected: Any, *, id: tuple[Any, ...], counts: list[int], **options: Any) -> None:
        super().__init__(actual, expected, id=id, **options)
        self.id = id  # BooleanPair's constructor drops the id.
        self.counts = counts

    def compare(self) -> None:
        try:
            super().compare()  # type: ignore[safe-super]
        except Mismatch:
            raise
        except ErrorMeta as failure:
            if failure.type is not AssertionError:
                raise
            raise Mismatch(failure.msg, self._fields(), id=self.id) from None
        self.counts.append(self._count())

    def _count(self) -> int:
        return 1

    def _fields(self) -> dict[str, Any]:
        return {"cause": "values", "count": 1, "mismatched": 1}


class NonePair(_Counted, _comparison.NonePair):
    def _count(self) -> int:
        return 0

    def _fields(self) -> dict[str, Any]:
        return {"cause": "structure"}


class BooleanPair(_Counted, _comparison.BooleanPair):
    pass


class NumberPair(_Counted, _comparison.NumberPair):
    def _fields(self) -> dict[str, Any]:
        if self.check_dtype and type(self.actual) is not type(self.expected):
            return {"cause": "attributes"}
        absolute = abs(self.actual - self.expected)
        relative = absolute / abs(self.expected) if self.expected != 0 else math.inf
        differences = {"max_abs_diff": absolute, "max_abs_index": (), "max_rel_diff": relative, "max_rel_index": ()}
        return super()._fields() | differences


class TensorLikePair(_Counted, _comparison.TensorLikePair):
    def _count(self) -> int:
        return 0 if self.actual.is_meta or self.expected.is_meta else int(self.actual.numel())

    def _fields(self) -> dict[str, Any]:
        return {"cause": "attributes"}

    def _equalize_attributes(self, actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
        actual, expected = _wait_if_async(actual), _wait_if_async(expected)
        if actual.layout != expected.layout or not (_is_readable(actual) and _is_readable(expected)):
            return super()._equalize_attributes(actual, expected)
        # Tensors are moved and promoted later, one tile at a time. Only an impossible promotion must raise here.
        if actual.dtype != expected.dtype and any(
            x.is_floating_point() and x.itemsize == 1 for x in (actual, expected)
        ):
            torch.promote_types(actual.dtype, expected.dtype)
        return actual, expected

    def _compare_values(self, actual: Tensor, expected: Tensor) -> None:
        if not shards.share_a_mesh(actual, expected):
            return super()._compare_values(actual, expected)
        actual, expected = shards.align(actual, expected)
        failure = None
        try:
            super()._compare_values(*(_wait_if_async(shards.local(tensor)) for tensor in (actual, expected)))
        except Mismatch as mismatch:
            failure = Mismatch(mismatch.msg, mismatch.fields, mismatch.diagnosis)  # A copy, to avoid a cycle.
            failure.add_line(shards.describe_shard(actual))
        ranks = shards.failing_ranks(actual, failure is not None)
        if failure is None and ranks:
            header = f"Tensor-likes are not {'equal' if self.rtol == 0 and self.atol == 0 else 'close'}!"
            failure = Mismatch(header, {"cause": "shard"})
        if failure is not None:
            if ranks:
                failure.add_line(shards.describe_failing_ranks(ranks))
            raise Mismatch(failure.msg, failure.fields, failure.diagnosis, self.id)

    def _compare_quantized_values(self, actual: Tensor, expected: Tensor, **tolerance: Any) -> None:
        if not (_is_readable(actual) and _is_readable(expected)):
            return super()._compare_quantized_values(actual, expected, **tolerance)
        self._run_comparer(actual, expected, identifier=lambda default: f"Quantized {default.lower()}", **tolerance)

    def _compare_regular_values_equal(
        self, actual: Tensor, expected: Tensor, *, equal_nan: bool = False, identifier: Identifier = None
    ) -> None:
        self._run_comparer(actual, expected, rtol=0, atol=0, equal_nan=equal_nan, identifier=identifier, indices=True)

    def _run_comparer(
        self,
        actual: Tensor,
        expected: Tensor,
        *,
        rtol: float,
        atol: float,
        equal_nan: bool,
        identifier: Identifier = None,
        indices: bool = False,
    ) -> None:
        if not (_is_readable(actual) and _is_readable(expected) and actual.shape == expected.shape):
            try:
                return super()._compare_regular_values_close(
                    actual, expected, rtol=rtol, atol=atol, equal_nan=equal_nan, identifier=identifier
                )
            except ErrorMeta as failure:
                raise Mismatch(failure.msg, _parse_counts(failure.msg), id=self.id) from None
        if callable(identifier):
            identifier = identifier("Tensor-likes" if actual.dim() else "Scalars")
        fields = _comparer.compare_values(actual, expected, rtol, atol, equal_nan, identifier or "", indices)
        if fields is not None:
            raise Mismatch.of_values(fields, self.id)

    _compare_regular_values_close = _run_comparer


def _parse_counts(message: str) -> dict[str, Any]:
    """The counts in a message from PyTorch's own comparison. A scalar's message has none."""
    found = re.search(r"Mismatched elements: (\d+) / (\d+)", message)
    mismatched, count = map(int, found.groups()) if found else (1, 1)
    return {"cause": "values", "count": count, "mismatched": mismatched}


PAIR_TYPES = (NonePair, BooleanPair, NumberPair, TensorLikePair)
