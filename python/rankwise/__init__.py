"""Rankwise checks that N ranks compute what one process computes. Most of it is the `rankwise` command.

PYTEST_DONT_REWRITE: pytest would warn whenever this package is imported before it loads the plugin.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # Importing typing would slow the start of every Python process of a job.
if TYPE_CHECKING:
    import torch

    from rankwise._testing.assert_close import CompareResult, assert_close, compare
else:

    def __getattr__(name):
        # These names need torch. Each is stored in the module, so only its first use comes here.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from rankwise._testing import assert_close

        globals()[name] = getattr(assert_close, name)
        return globals()[name]


__all__ = ["CompareResult", "assert_close", "compare", "mark"]


def __dir__() -> list[str]:
    return __all__


def mark(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Add a point of comparison called `name`, and return `tensor` unchanged.

    Outside `rankwise check` and `rankwise record` it does nothing. It never communicates, so any ranks may call it.
    """
    import torch

    if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
        raise TypeError(f"mark takes a str and a torch.Tensor, got {type(name).__name__} and {type(tensor).__name__}")
    if not torch.compiler.is_compiling() and (hooks := sys.modules.get("rankwise._record.install")):
        hooks.mark(name, tensor)
    return tensor
