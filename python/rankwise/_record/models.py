"""Name modules and parameters as the unwrapped model does."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from rankwise._record.patching import replaces
from rankwise._record.tensors import Fields, local_data, placement_of

WRAPPED = frozenset({"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"})
WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)

# A program may call a model's parts and never the model, and a module does not know its parent.
_alive: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()


def install() -> None:
    def track(name: str) -> None:
        original = getattr(nn.Module, name)

        @replaces(nn.Module, name)
        def tracked(self: nn.Module, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            _alive[id(self)] = self

    track("__init__")
    track("__setstate__")


def _is_wrapping(module: nn.Module, child: str) -> bool:
    return child in WRAPPED or (child == "module" and isinstance(module, WRAPPERS))


def _join(*parts: str) -> str:
    return ".".join(word for part in parts for word in part.split(".") if word and word not in WRAPPED)


def walk(module: nn.Module, name: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, nn.Module]]:
    """Every module under every name that it has. A wrapper has the name of what it wraps."""
    yield name, module
    for key, child in module._modules.items():
        if child is not None and id(child) not in above:
            yield from walk(child, name if _is_wrapping(module, key) else _join(name, key), (*above, id(module)))


def _is_fully_sharded(module: nn.Module) -> bool:
    """fully_shard swaps in a subclass of its own making."""
    return type(module).__bases__[0].__name__ == "FSDPModule"


def type_of(module: nn.Module) -> str:
    for key, child in module._modules.items():
        if child is not None and _is_wrapping(module, key):
            return type_of(child)
    return (type(module).__bases__[-1] if _is_fully_sharded(module) else type(module)).__name__


def is_data_parallel(module: nn.Module) -> bool:
    """Whether it is a wrapper that averages gradients over several ranks."""
    if isinstance(module, nn.parallel.DistributedDataParallel) or "_handle" in module.__dict__:
        group = getattr(module, "process_group", None)
        return group is not None and group.size() > 1
    meshes = (getattr(parameter, "device_mesh", None) for parameter in module.parameters())
    return _is_fully_sharded(module) and any(mesh is not None and mesh.size(0) > 1 for mesh in meshes)


def outermost(module: nn.Module) -> nn.Module:
    parents = {id(child): parent for parent in list(_alive.values()) for child in parent._modules.values()}
    while id(module) in parents:
        module = parents.pop(id(module))
    return module


def owners(tensors: set[int]) -> list[nn.Module]:
    """The modules that hold a parameter with one of these ids."""
    return [module for module in list(_alive.values()) if any(id(p) in tensors for p in module._parameters.values())]


@dataclass
class Parameter:
    model: int
    name: str
    holder: Tensor  # What an optimizer holds: the parameter, or the flat parameter that it is part of.
    owner: int | None = None  # The id of the module that has it.
    aliases: list[str] = field(default_factory=list)
    part: Callable[[Tensor], Tensor] | None = None
    placement: Fields | None = None

    def read(self, tensor: Tensor | None) -> tuple[Tensor, Fields | None] | None:
        """This parameter's share of `tensor`, which is the holder or its gradient."""
        data = None if tensor is None else local_data(tensor)
        if data is None:
            return None
        if self.part is None:
            return data, placement_of(tensor, data)
        data = self.part(data.flatten())
        fits = self.placement is not None and data.numel() == self.placement["held"][0][0][1]
        return data, self.placement if fits else None


def _unflatten(model: int, prefix: str, flat: Any) -> Iterator[Parameter]:
    """The original parameters in this rank's shard of an FSDP1 flat parameter."""
    for index, (name, shape, shard) in enumerate(zip(flat._fqns, flat._shapes, flat._shard_param_infos, strict=True)):
        info = flat._param_infos[index]
        count = shard.numel_in_shard or 0
        begin = 0 if flat._params else shard.offset_in_shard or 0
        yield Parameter(
            model,
            _join(prefix, name),
            flat._params[index] if flat._params else flat,
            id(info.module),
            [
                _join(prefix, tied.module_name, tied.param_name)
                for tied in flat._shared_param_infos
                if tied.prim_module is info.module and tied.prim_param_name == info.param_name
            ],
            lambda data, span=slice(begin, begin + count): data[span],  # type: ignore[misc]
            {"whole": list(shape), "flat": True, "held": [[(shard.intra_param_start_idx or 0, count)]]},
        )


def parameters_of(model: int, members: Iterable[tuple[str, nn.Module]]) -> list[Parameter]:
    found: dict[int, Parameter] = {}
    unflattened: list[Parameter] = []
    flattened: set[int] = set()
    for prefix, module in members:
        flat = getattr(module.__dict__.get("_handle"), "flat_param", None)
        if flat is not None and id(flat) not in flattened:
            flattened.update(map(id, [flat, *(flat._params or ()), *(flat._shared_params or ())]))
            unflattened += _unflatten(model, prefix, flat)
        for key, tensor in module._parameters.items():
            if tensor is None or id(tensor) in flattened:
                continue
            if id(tensor) in found:
                found[id(tensor)].aliases.append(_join(prefix, key))
            else:
                found[id(tensor)] = Parameter(model, _join(prefix, key), tensor, id(module))
    return [*unflattened, *found.values()]
