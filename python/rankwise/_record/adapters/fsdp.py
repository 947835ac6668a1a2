"""FullyShardedDataParallel (FSDP1), and fully_shard (FSDP2), whose parameters are DTensors."""

from collections.abc import Iterator

from torch import nn

from rankwise._record.adapters.ddp import has_peers
from rankwise._record.layout import Parameter, Placement

WRAPPED = "_fsdp_wrapped_module"


def _is_fully_sharded(module: nn.Module) -> bool:
    """fully_shard replaces a module's class with a subclass of FSDPModule and the original class."""
    return type(module).__bases__[0].__name__ == "FSDPModule"


def original_class(module: nn.Module) -> type:
    return type(module).__bases__[-1] if _is_fully_sharded(module) else type(module)


def is_data_parallel(module: nn.Module) -> bool:
    if "_handle" in module.__dict__:
        return has_peers(module)
    meshes = (getattr(parameter, "device_mesh", None) for parameter in module.parameters())
    return _is_fully_sharded(module) and any(mesh is not None and mesh.size(0) > 1 for mesh in meshes)


def unflatten(model: int, module: nn.Module, seen: set[int]) -> Iterator[Parameter]:
    """The original parameters in this rank's shard of an FSDP1 flat parameter, named relative to `module`."""
    flat = getattr(module.__dict__.get("_handle"), "flat_param", None)
    if flat is None or id(flat) in seen:
        return
    seen.update(map(id, [flat, *(flat._params or ()), *(flat._shared_params or ())]))
    for index, (name, shape, shard) in enumerate(zip(flat._fqns, flat._shapes, flat._shard_param_infos, strict=True)):
        info = flat._param_infos[index]
        count = shard.numel_in_shard or 0
        begin = 0 if flat._params else shard.offset_in_shard or 0
        aliases = [
            f"{tied.module_name}.{tied.param_name}"
            for tied in flat._shared_param_infos
            if tied.prim_module is info.module and tied.prim_param_name == info.param_name
        ]
        holder = flat._params[index] if flat._params else flat
        placement = Placement(list(shape), [[(shard.intra_param_start_idx or 0, count)]], flat=True)
        yield Parameter(model, name, holder, id(info.module), aliases, slice(begin, begin + count), placement)
