"""DTensor, which declares where its local values lie in the whole."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rankwise._launch.imports import is_instance
from rankwise._record.layout import Placement

_placements: dict[object, Placement | None] = {}


def is_dtensor(tensor: Any) -> bool:
    return is_instance(tensor, "torch.distributed.tensor", "DTensor")


def unwrap(tensor: Any, unwrapped: Callable[[Any], Any]) -> Any:
    return unwrapped(tensor._local_tensor) if is_dtensor(tensor) else None


def _ranges(indices: Tensor) -> list[tuple[int, int]]:
    if indices.numel() == 0:
        return []
    begins = [0, *((indices.diff() != 1).nonzero().flatten() + 1).tolist()]
    return [(int(indices[begin]), end - begin) for begin, end in zip(begins, [*begins[1:], len(indices)], strict=True)]


def _describe(tensor: Any) -> Placement | None:
    mesh, whole = tensor.device_mesh, list(tensor.shape)
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return None
    # Each placement splits the indices as it split the data, so strided shards need no rule of their own.
    indices = [torch.arange(size, device="cpu") for size in whole]
    summed: list[int | slice] = list(coordinate)
    weight = 1.0
    for axis, placement in enumerate(tensor.placements):
        if placement.is_partial():
            if placement.reduce_op not in ("sum", "avg"):
                return None
            summed[axis] = slice(None)
            weight /= mesh.size(axis) if placement.reduce_op == "avg" else 1
        elif not placement.is_replicate():
            dim = placement.dim
            column = indices[dim].view([-1 if other == dim else 1 for other in range(len(whole))])
            parts, _ = placement._split_tensor(column, mesh.size(axis), with_padding=False)
            indices[dim] = parts[coordinate[axis]].flatten()
    peers = tuple(mesh.mesh[tuple(summed)].flatten().tolist())
    return Placement(whole, [_ranges(held) for held in indices], False, peers if len(peers) > 1 else (), weight)


def placement_of(tensor: Any, data: Tensor) -> Placement | None:
    """Where a DTensor says that its local `data` belongs. None if it does not say, or if `data` does not fit there."""
    if not is_dtensor(tensor):
        return None
    key = (tensor.device_mesh, tensor.placements, tensor.shape)
    if key not in _placements:
        _placements[key] = _describe(tensor)
    found = _placements[key]
    fits = found is not None and [sum(count for _, count in held) for held in found.held] == list(data.shape)
    return found if fits and not data.is_complex() else None
