"""FullyShardedDataParallel (FSDP1), and fully_shard (FSDP2), whose parameters are DTensors."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from rankwise._record.adapters.ddp import has_peers
from rankwise._record.layout import Parameter, Placement

WRAPPED = "_fsdp_wrapped_module"

# The id of a parameter's module and its name there; the tensor that gets its gradient, and its part of that.
Gathered = tuple[tuple[int, str], tuple[Tensor, slice]]


def _is_fully_sharded(module: nn.Module) -> bool:
    """fully_shard replaces a module's class with a subclass of FSDPModule and the original class."""
    return type(module).__bases__[0].__name__ == "FSDPModule"


def _flat_parameter_of(module: nn.Module) -> Any:
    return getattr(module.__dict__.get("_handle"), "flat_param", None)


def original_class(module: nn.Module) -> type:
    return type(module).__bases__[-1] if _is_fully_sharded(module) else type(module)


def is_data_parallel(module: nn.Module) -> bool:
    if "_handle" in module.__dict__:
        return has_peers(module)
    meshes = (getattr(parameter, "device_mesh", None) for parameter in module.parameters())
    return _is_fully_sharded(module) and any(mesh is not None and mesh.size(0) > 1 for mesh in meshes)


def unflatten(model: int, module: nn.Module, seen: set[int]) -> Iterator[Parameter]:
    """The original parameters in this rank's shard of an FSDP1 flat parameter, named relative to `module`."""
    flat = _flat_parameter_of(module)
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


def _gathered_by_fully_shard(module: Any) -> Iterator[Gathered]:
    state = module._get_fsdp_state()
    # In older releases a module has one group at most.
    for group in filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]):
        for parameter in (each for each in group.fsdp_params if hasattr(each, "_unsharded_param")):
            place = parameter._module_info
            yield (id(place.module), place.param_name), (parameter._unsharded_param, slice(None))


def _gathered_in_flat_parameter(flat: Any) -> Iterator[Gathered]:
    ends = itertools.accumulate(flat._numels_with_padding)
    parts = zip(ends, flat._numels_with_padding, flat._is_padding_mask, strict=True)
    spans = (slice(end - count, end) for end, count, is_padding in parts if not is_padding)
    for place, span in zip(flat._param_infos, spans, strict=True):
        yield (id(place.module), place.param_name), (flat, span)


def gathered_parameters(module: Any) -> Iterator[Gathered]:
    """The whole parameters that FSDP gathers for the forward and backward passes."""
    if hasattr(type(module), "_get_fsdp_state"):
        yield from _gathered_by_fully_shard(module)
    elif (flat := _flat_parameter_of(module)) is not None:
        yield from _gathered_in_flat_parameter(flat)
