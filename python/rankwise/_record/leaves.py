"""The leaves of a batch or a sample."""

import copy
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor

from rankwise._record.tensors import child_slot, children


def is_plain(value: object) -> bool:
    return value is None or isinstance(value, str | int | float)


def is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def map_leaves(value: Any, change: Callable[[str, Any], Any], slot: str = "") -> Any:
    """A copy of `value` with each leaf changed. A list of plain values is one leaf."""
    items = children(value)
    if items is None or (isinstance(value, list | tuple) and all(map(is_plain, value))):
        return change(slot, value)
    changed = {key: map_leaves(item, change, child_slot(slot, key)) for key, item in items}
    if all(changed[key] is item for key, item in items):
        return value
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))(changed.values())
    result = copy.copy(value)
    for key, item in changed.items():
        if isinstance(result, MutableMapping):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result


def leaves_of(value: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_leaves(value, found.setdefault)
    return found
