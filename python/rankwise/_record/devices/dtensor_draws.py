"""Random DTensors on a CPU mesh.

On GPUs, DTensor gives distinct shards and equal replicas. On CPUs, ranks with one seed would all draw the same shard.
So every rank draws the whole tensor, and takes its part of the first rank's.
"""

from collections.abc import Callable
from typing import Any

import torch

from rankwise._record.patching import replaces


def install(dtensor: Any) -> None:
    """`dtensor` is the module torch.distributed.tensor. A second call does nothing."""
    handlers, create = dtensor.DTensor._op_dispatcher._custom_op_handlers, dtensor._api._dtensor_init_helper
    normal, uniform = torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default
    if normal in handlers:
        return

    def draw_whole(operator: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensor = args[0]
        if not tensor.is_meta:
            whole = operator(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"), *args[1:], **kwargs)
            part = dtensor.distribute_tensor(whole, tensor.device_mesh, tensor.placements)
            tensor._local_tensor.copy_(part._local_tensor)
        return tensor

    handlers[normal] = handlers[uniform] = draw_whole

    # DTensor's own rand and randn refuse a CPU.
    @replaces(dtensor._api, "_dtensor_init_helper")
    def created(factory: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if factory not in (torch.rand, torch.randn):
            return create(factory, *args, **kwargs)
        with torch.no_grad():
            return (uniform if factory is torch.rand else normal)(create(torch.empty, *args, **kwargs))
