"""Importing this makes the test device PyTorch's accelerator."""

import sys
import types
from pathlib import Path

import torch
import torch.distributed as dist


def register():
    sys.path.append(str(Path(__file__).parents[2] / "build" / "toy"))
    import _toy

    def create_backend(store, rank, world, timeout):
        return _toy.queued(dist.ProcessGroupGloo(store, rank, world, timeout))

    torch.utils.rename_privateuse1_backend("toy")
    module = types.ModuleType("torch.toy")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 2,
        current_device=torch.accelerator.current_device_index,
        set_device=torch.accelerator.set_device_index,
        current_stream=torch.accelerator.current_stream,
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
        _sleep=_toy.sleep,
    )
    torch._register_device_module("toy", module)
    dist.Backend.register_backend("queued", create_backend, devices=["toy"])
    dist.Backend.default_device_backend_map["toy"] = "queued"


register()
