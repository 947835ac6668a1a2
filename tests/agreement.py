"""Holds `rankwise.assert_close` and `rankwise.compare` against `torch.testing.assert_close`."""

import rankwise
import torch


def raised_by(function, *inputs, **options):
    try:
        function(*inputs, **options)
    except Exception as error:
        return error
    return None


def assert_agrees(actual, expected, **options):
    """The decision and exception type are PyTorch's, and its whole message opens ours. Returns `compare`'s result."""
    theirs = raised_by(torch.testing.assert_close, actual, expected, **options)
    ours = raised_by(rankwise.assert_close, actual, expected, **options)
    assert type(ours) is type(theirs), f"{ours!r}\nagainst PyTorch's\n{theirs!r}"
    if theirs is not None:
        assert f"{ours}\n".startswith(f"{theirs}\n"), f"{ours}\nagainst PyTorch's\n{theirs}"
    if theirs is not None and type(theirs) is not AssertionError:
        assert type(raised_by(rankwise.compare, actual, expected, **options)) is type(theirs)
        return None
    result = rankwise.compare(actual, expected, **options)
    assert (bool(result), result.message) == (ours is None, str(ours or ""))
    return result
