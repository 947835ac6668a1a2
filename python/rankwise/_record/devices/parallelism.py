"""The device arguments of DDP, FSDP, DeviceMesh and pipeline stages."""

from collections.abc import Callable
from typing import Any

import torch

from rankwise._launch.imports import after_import
from rankwise._record.devices import mapping
from rankwise._record.devices.mapping import dropped, map_arguments, mapped


def _fsdp_device(device: Any) -> Any:
    """With no device, FSDP looks for an accelerator and refuses a CPU."""
    if device is None:
        return torch.device("cpu") if mapping.target == "cpu" else None
    return mapped(device if isinstance(device, int) else torch.device(device))


def _draw_whole(operator: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from torch.distributed.tensor import distribute_tensor

    tensor = args[0]
    if not tensor.is_meta:
        whole = operator(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"), *args[1:], **kwargs)
        tensor._local_tensor.copy_(distribute_tensor(whole, tensor.device_mesh, tensor.placements)._local_tensor)
    return tensor


def _draw_distinct_shards(dtensor: Any) -> None:
    """On GPUs, DTensor draws distinct shards and equal replicas. On CPUs, ranks with one seed would draw one shard."""
    for operator in (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default):
        dtensor.DTensor._op_dispatcher._custom_op_handlers[operator] = _draw_whole


def _mesh_device(device_type: str) -> Any:
    if mapping.target == "cpu" and mapping.replaced_type(device_type):
        after_import("torch.distributed.tensor", _draw_distinct_shards)
    return mapped(device_type)


def _map_constructor(module: str, name: str, **converters: Callable[[Any], Any]) -> None:
    after_import(module, lambda found: map_arguments(getattr(found, name), "__init__", **converters))


def install() -> None:
    # With no `device_ids`, DDP leaves its inputs where they are. On an accelerator it must move them.
    ddp: dict[str, Callable[[Any], Any]] = {"device_ids": dropped, "output_device": dropped}
    if mapping.target != "cpu":
        ddp = {"device_ids": lambda ids: ids and [mapped(device) for device in ids], "output_device": mapped}
    _map_constructor("torch.nn.parallel", "DistributedDataParallel", **ddp)
    _map_constructor("torch.distributed.fsdp", "FullyShardedDataParallel", device_id=_fsdp_device)
    _map_constructor("torch.distributed.device_mesh", "DeviceMesh", device_type=_mesh_device)
    _map_constructor("torch.distributed.pipelining.stage", "_PipelineStageBase", device=mapped)
