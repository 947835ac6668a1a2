"""Find the tensors in a value, and the local data and declared placement of each."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch

Fields = dict[str, Any]

PRECISIONS = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def children(value: object) -> list[tuple[Any, Any]] | None:
    """The keys and items of a container, or None for anything else."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None


def child_slot(slot: str, key: object) -> str:
    return f"{slot}.{key}" if slot else str(key)


def tensors_in(value: object, slot: str = "", depth: int = 4) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield slot, value
    elif depth > 0:
        for key, item in children(value) or ():
            yield from tensors_in(item, child_slot(slot, key), depth - 1)


def _is(tensor: Tensor, module: str, name: str) -> bool:
    return isinstance(tensor, getattr(sys.modules.get(module), name, ()))


def is_dtensor(tensor: Any) -> bool:
    return _is(tensor, "torch.distributed.tensor", "DTensor")


def outside_transforms() -> AbstractContextManager[object]:
    """Inside torch.func, an operator on a plain tensor would return a wrapped one."""
    return nullcontext() if _functorch.peek_interpreter_stack() is None else torch._C._DisableFuncTorch()


def _has_own_dispatch(tensor: Any) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _is_fake(tensor: Any) -> bool:
    return bool(tensor.is_meta) or _is(tensor, "torch._subclasses.fake_tensor", "FakeTensor")


def _inside_subclass(tensor: Any) -> Tensor | None:
    """The tensor that has a subclass's values: the only inner one of its shape and dtype, or its own storage."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else vars(tensor)
    inner = [part for name in names if isinstance(part := getattr(tensor, name), Tensor)]
    with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
        if tensor.layout == torch.strided and torch._C._has_storage(tensor) and Tensor.data_ptr(tensor) != 0:
            return Tensor.detach(tensor).as_subclass(Tensor)
        whole = [part for part in inner if part.shape == tensor.shape and part.dtype == tensor.dtype]
    return whole[0] if len(whole) == 1 else None


def _unwrapped(tensor: Any) -> Any:
    """A plain tensor, or else the innermost wrapper that cannot be seen through."""
    if _functorch.is_gradtrackingtensor(tensor):
        return _unwrapped(_functorch.get_unwrapped(tensor))
    if _functorch.is_batchedtensor(tensor):
        # The dimensions of enclosing vmaps come first, and this one's follows them.
        outer = _functorch.get_unwrapped(tensor)
        inner = _unwrapped(outer)
        before = inner.dim() - outer.dim()
        return inner.movedim(before + _functorch.maybe_get_bdim(tensor), before)
    if is_dtensor(tensor):
        return _unwrapped(tensor._local_tensor)
    if _is(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        return _unwrapped(tensor.trigger_wait())
    if _has_own_dispatch(tensor) and not _is_fake(tensor) and not tensor.is_nested:
        inner = _inside_subclass(tensor)
        return tensor if inner is None else _unwrapped(inner)
    return tensor


def local_data(tensor: Any) -> Tensor | None:
    """This rank's dense values. None if it has none, being meta, fake or freed, or if they cannot be read."""
    with outside_transforms():
        tensor = _unwrapped(tensor)
        if (
            _has_own_dispatch(tensor)
            or torch.nn.parameter.is_lazy(tensor)
            or tensor.is_meta
            or tensor.is_nested
            or tensor._is_zerotensor()
            or _functorch.is_functorch_wrapped_tensor(tensor)
        ):
            return None
        data: Tensor = tensor.detach()
        if data.layout != torch.strided or data.is_quantized:
            return data.dequantize() if data.is_quantized else data.to_dense()
        return data if data.numel() == 0 or data.untyped_storage().size() > 0 else None


def why_unreadable(tensor: Any) -> str | None:
    """For a tensor that has no `local_data`: why, if it does have values."""
    with outside_transforms():
        tensor = _unwrapped(tensor)
    if tensor.is_nested:
        return "it is a nested tensor"
    if _has_own_dispatch(tensor) and not _is_fake(tensor) and not torch.nn.parameter.is_lazy(tensor):
        return f"the values inside a {type(tensor).__name__} cannot be read"
    return None


def _ranges(indices: Tensor) -> list[tuple[int, int]]:
    if indices.numel() == 0:
        return []
    begins = [0, *((indices.diff() != 1).nonzero().flatten() + 1).tolist()]
    return [(int(indices[begin]), end - begin) for begin, end in zip(begins, [*begins[1:], len(indices)], strict=True)]


_placements: dict[object, Fields | None] = {}


def _describe(tensor: Any) -> Fields | None:
    mesh, whole = tensor.device_mesh, list(tensor.shape)
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return None
    # Each placement splits the indices as it split the data, which covers strided shards with no rule of ours.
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
    peers = mesh.mesh[tuple(summed)].flatten().tolist()
    return {
        "whole": whole,
        "held": [_ranges(held) for held in indices],
        "summed_over": peers if len(peers) > 1 else [],
        "weight": weight,
    }


def placement_of(tensor: Any, data: Tensor) -> Fields | None:
    """Where a DTensor says that its local `data` belongs. None if it does not say, or says what cannot be."""
    if not is_dtensor(tensor):
        return None
    key = (tensor.device_mesh, tensor.placements, tensor.shape)
    if key not in _placements:
        _placements[key] = _describe(tensor)
    found = _placements[key]
    fits = found is not None and [sum(count for _, count in held) for held in found["held"]] == list(data.shape)
    return found if fits and not data.is_complex() else None
