from types import NotImplementedType
from typing import Any

import torch

class Error(RuntimeError): ...

def is_readable(tensor: torch.Tensor, /) -> bool: ...
def compare_plain(
    actual: object,
    expected: object,
    allow_subclasses: object,
    rtol: object,
    atol: object,
    equal_nan: object,
    check_stride: object,
    /,
) -> dict[str, Any] | NotImplementedType | None: ...
def compare_values(
    actual: torch.Tensor,
    expected: torch.Tensor,
    rtol: float,
    atol: float,
    equal_nan: bool,
    identifier: str,
    indices: bool,
    /,
) -> dict[str, Any] | None: ...
