"""torch.func, whose transforms wrap tensors."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch._C import _functorch


def outside_transforms() -> AbstractContextManager[object]:
    """Inside a transform, an operator on a plain tensor would return a wrapped one."""
    return nullcontext() if _functorch.peek_interpreter_stack() is None else torch._C._DisableFuncTorch()


def unwrap(tensor: Any, unwrapped: Callable[[Any], Any]) -> Any:
    if _functorch.is_gradtrackingtensor(tensor):
        return unwrapped(_functorch.get_unwrapped(tensor))
    if not _functorch.is_batchedtensor(tensor):
        return None
    # The dimensions of enclosing vmaps come first, and this vmap's dimension follows them.
    outer = _functorch.get_unwrapped(tensor)
    inner = unwrapped(outer)
    before = inner.dim() - outer.dim()
    return inner.movedim(before + _functorch.maybe_get_bdim(tensor), before)
