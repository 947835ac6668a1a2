"""The device arguments of DDP, FSDP, DeviceMesh and pipeline stages."""

from collections.abc import Callable
from typing import Any

import torch

from rankwise._launch.imports import after_import
from rankwise._record.devices import dtensor_draws, mapping
from rankwise._record.devices.mapping import dropped, map_arguments, mapped
from rankwise._record.patching import replaces


def _fsdp_device(device: Any) -> Any:
    """With no device, FSDP looks for an accelerator and refuses a CPU."""
    if device is None:
        return torch.device("cpu") if mapping.target == "cpu" else None
    return mapped(device if isinstance(device, int) else torch.device(device))


def _mesh_device(device_type: str) -> Any:
    if mapping.target == "cpu" and mapping.replaced_type(device_type):
        after_import("torch.distributed.tensor", dtensor_draws.install)
    return mapped(device_type)


def _map_constructor(module: str, name: str, **converters: Callable[[Any], Any]) -> None:
    after_import(module, lambda found: map_arguments(getattr(found, name), "__init__", **converters))


def _accept_cpu_in_fsdp(init_utils: Any) -> None:
    @replaces(init_utils, "_check_module_states_for_sync_module_states")
    def accepted(module_states: Any) -> None:
        pass

    # FSDP waits for the stream when it offloads to the CPU.
    torch.cpu.Stream.synchronize = lambda self: None  # type: ignore[attr-defined]


def _accept_bfloat16_hooks() -> None:
    ddp = torch.nn.parallel.DistributedDataParallel
    check: Callable[..., None] = ddp._check_comm_hook

    # PyTorch asks for NCCL with its own bfloat16 hooks, although Gloo reduces that type too.
    @replaces(ddp, "_check_comm_hook")
    def checked(self: Any, hook: Any) -> None:
        if not getattr(hook, "__name__", "").startswith("bf16_compress"):
            check(self, hook)


def install() -> None:
    if mapping.target == "cpu":
        after_import("torch.distributed.fsdp._init_utils", _accept_cpu_in_fsdp)
        _accept_bfloat16_hooks()
    # With no `device_ids`, DDP leaves its inputs where they are. On an accelerator it must move them.
    ddp: dict[str, Callable[[Any], Any]] = {"device_ids": dropped, "output_device": dropped}
    if mapping.target != "cpu":
        ddp = {"device_ids": lambda ids: ids and [mapped(device) for device in ids], "output_device": mapped}
    _map_constructor("torch.nn.parallel", "DistributedDataParallel", **ddp)
    _map_constructor("torch.distributed.fsdp", "FullyShardedDataParallel", device_id=_fsdp_device)
    _map_constructor("torch.distributed.device_mesh", "DeviceMesh", device_type=_mesh_device)
    _map_constructor("torch.distributed.pipelining.stage", "_PipelineStageBase", device=mapped)
