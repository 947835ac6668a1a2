"""DTensor.from_local, by which tensor parallelism declares, unchecked, that an input is equal on several ranks."""

from typing import Any

import torch
from torch import Tensor

from rankwise._launch.imports import after_import
from rankwise._record import current
from rankwise._record.patching import never_compiled, replaces


@never_compiled
def _observe(local: Tensor, result: Any) -> None:
    if (session := current.live()) is None or isinstance(local, torch.nn.Parameter):
        return
    mesh = result.device_mesh
    if (coordinate := mesh.get_coordinate()) is not None:
        along = [slice(None) if p.is_replicate() else at for p, at in zip(result.placements, coordinate, strict=True)]
        session.calls.declare_replicated(local, mesh.mesh[tuple(along)].flatten().tolist())


def _hook(module: Any) -> None:
    from_local = module.DTensor.from_local

    @replaces(module.DTensor, "from_local")
    def observed(local_tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = from_local(local_tensor, *args, **kwargs)
        if not torch.compiler.is_compiling():
            _observe(local_tensor, result)
        return result

    module.DTensor.from_local = staticmethod(observed)


def install() -> None:
    after_import("torch.distributed.tensor", _hook)
