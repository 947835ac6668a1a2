"""Find the tensors in a value, and the local data and declared placement of each."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch

from rankwise._launch.imports import is_instance
from rankwise._record import adapters
from rankwise._record.adapters.func import outside_transforms
from rankwise._record.layout import Placement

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


def _has_own_dispatch(tensor: Any) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _is_fake(tensor: Any) -> bool:
    return bool(tensor.is_meta) or is_instance(tensor, "torch._subclasses.fake_tensor", "FakeTensor")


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
    """The plain tensor inside any wrappers, or the first wrapper that cannot be opened."""
    for unwrap in adapters.UNWRAPPERS:
        if (inner := unwrap(tensor, _unwrapped)) is not None:
            return inner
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
    """Why a tensor has no `local_data`. None if the reason is that it has no values."""
    with outside_transforms():
        tensor = _unwrapped(tensor)
    if tensor.is_nested:
        return "it is a nested tensor"
    if _has_own_dispatch(tensor) and not _is_fake(tensor) and not torch.nn.parameter.is_lazy(tensor):
        return f"the values inside a {type(tensor).__name__} cannot be read"
    return None


def placement_of(tensor: Tensor, data: Tensor) -> Placement | None:
    """Where `tensor` declares that its local `data` belongs."""
    return next(filter(None, (read(tensor, data) for read in adapters.PLACEMENT_READERS)), None)


def gradient_of(tensor: Tensor) -> Tensor | None:
    if tensor.grad is not None:
        return tensor.grad
    return next((found for read in adapters.GRADIENT_READERS if (found := read(tensor)) is not None), None)
