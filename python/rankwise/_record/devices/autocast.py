"""Mixed precision: autocast, its state, and GradScaler."""

from typing import Any

import torch

from rankwise._record.devices import mapping
from rankwise._record.devices.mapping import map_arguments, mapped
from rankwise._record.patching import replaces


def _map_autocast() -> None:
    create, is_enabled, get_dtype = torch.autocast.__init__, torch.is_autocast_enabled, torch.get_autocast_dtype

    def dtype_of(device_type: str) -> torch.dtype:
        """Outside autocast, each type of device has its own default: float16 for CUDA, and bfloat16 for the CPU."""
        return get_dtype(mapping.target if is_enabled(mapping.target) else device_type)

    @replaces(torch.autocast, "__init__")
    def created(
        self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        if mapping.replaced_type(device_type):
            dtype = dtype or dtype_of(device_type)
            # CUDA accepts float32, which the CPU would refuse with a warning.
            enabled = enabled and dtype != torch.float32
            device_type = mapped(device_type)
        create(self, device_type, dtype, enabled, cache_enabled)

    # PyTorch saves and restores the state of each type of device with these two, and must get the true one.
    @replaces(torch, "is_autocast_enabled")
    def enabled(device_type: str = "cuda") -> bool:
        is_replaced = mapping.replaced_type(device_type) and mapping.called_by_program()
        return is_enabled(mapping.target if is_replaced else device_type)

    @replaces(torch, "get_autocast_dtype")
    def current_dtype(device_type: str) -> torch.dtype:
        is_replaced = mapping.replaced_type(device_type) and mapping.called_by_program()
        return dtype_of(device_type) if is_replaced else get_dtype(device_type)

    @replaces(torch, "get_autocast_gpu_dtype")
    def gpu_dtype() -> torch.dtype:
        return dtype_of("cuda")


def install() -> None:
    _map_autocast()
    map_arguments(torch.amp.GradScaler, "__init__", device=mapped)
    for name in ("custom_fwd", "custom_bwd"):
        map_arguments(torch.amp, name, device_type=mapped)
