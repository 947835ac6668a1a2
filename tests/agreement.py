"""Compares `rankwise.assert_close` and `rankwise.compare` with `torch.testing.assert_close`."""

import rankwise
import torch


def raised_by(function, *inputs, **options):
    try:
        function(*inputs, **options)
    except Exception as error:
        return error
    return None


def assert_agrees(actual, expected, **options):
    """Require PyTorch's decision and exception type, and its message as a prefix. Returns `compare`'s result."""
    reference = raised_by(torch.testing.assert_close, actual, expected, **options)
    error = raised_by(rankwise.assert_close, actual, expected, **options)
    assert type(error) is type(reference), f"{error!r}\nagainst PyTorch's\n{reference!r}"
    if reference is not None:
        assert f"{error}\n".startswith(f"{reference}\n"), f"{error}\nagainst PyTorch's\n{reference}"
    if reference is not None and type(reference) is not AssertionError:
        assert type(raised_by(rankwise.compare, actual, expected, **options)) is type(reference)
        return None
    result = rankwise.compare(actual, expected, **options)
    assert (bool(result), result.message) == (error is None, str(error or ""))
    return result
