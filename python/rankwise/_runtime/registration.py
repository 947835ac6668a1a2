"""The entry points through which PyTorch finds the backend. They load nothing until the backend is used."""

from __future__ import annotations

import functools

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from rankwise._runtime.backend import BackendFactory


@functools.cache
def _factory() -> BackendFactory:
    from rankwise._runtime.backend import BackendFactory

    return BackendFactory()


def _create(group: Any, options: Any) -> Any:
    return _factory()(group, options)


def register() -> None:
    import torch
    import torch.distributed as dist

    accelerator = torch.accelerator.current_accelerator()
    devices = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    dist.Backend.register_backend("rankwise", _create, extended_api=True, devices=devices)


def register_if_never_asked() -> None:
    """Runs in every `import torch`, for the releases that do not look for a backend's entry point."""
    import torch.distributed as dist

    if dist.is_available() and not hasattr(dist.Backend, "_ensure_backend_registered"):
        register()
