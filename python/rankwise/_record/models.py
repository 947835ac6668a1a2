"""Name modules and parameters as the unwrapped model does."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rankwise._record import adapters, sources
from rankwise._record.adapters.fsdp import original_class
from rankwise._record.layout import Parameter, Placement
from rankwise._record.patching import never_compiled, replaces
from rankwise._record.tensors import local_data, placement_of

# Every module, so that parents can be found: a program may call a model's parts and never the model.
_alive: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()
# By a module's id: its place in the order of creation, and the line that made it.
_made: dict[int, tuple[int, str]] = {}
_numbers = itertools.count()


@never_compiled
def _note_creation(module: nn.Module) -> None:
    _made[id(module)] = next(_numbers), sources.own_line(outside_constructors=True)


@functools.cache
def install() -> None:
    def track(name: str) -> None:
        original = getattr(nn.Module, name)

        @replaces(nn.Module, name)
        def tracked(self: nn.Module, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            _alive[id(self)] = self
            if not torch.compiler.is_compiling():
                _note_creation(self)

    track("__init__")
    track("__setstate__")


def _is_wrapping(module: nn.Module, child: str) -> bool:
    return child in adapters.WRAPPED_ATTRIBUTES or any(test(module, child) for test in adapters.WRAPPER_TESTS)


def _join(*parts: str) -> str:
    return ".".join(word for word in ".".join(parts).split(".") if word and word not in adapters.WRAPPED_ATTRIBUTES)


def walk(module: nn.Module, name: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, nn.Module]]:
    """Every module under every name that it has. A wrapper has the name of what it wraps."""
    yield name, module
    for key, child in module._modules.items():
        if child is not None and id(child) not in above:
            yield from walk(child, name if _is_wrapping(module, key) else _join(name, key), (*above, id(module)))


def is_data_parallel(members: list[tuple[str, nn.Module]]) -> bool:
    """Whether a wrapper averages the gradients of the whole model, or of each part, as of an actor and a critic."""
    unwrapped = {id(weight) for weight in members[0][1].parameters() if weight.requires_grad}
    for prefix, member in members:
        if any(test(member) for test in adapters.DATA_PARALLEL_TESTS):
            unwrapped -= set(map(id, member.parameters()))
            if not prefix or not unwrapped:
                return True
    return False


def type_of(module: nn.Module) -> str:
    for key, child in module._modules.items():
        if child is not None and _is_wrapping(module, key):
            return type_of(child)
    return original_class(module).__name__


def _number_of(module: nn.Module) -> int:
    return _made.get(id(module), (0,))[0]


def _keeps_average(parent: nn.Module) -> bool:
    """Whether `parent` was given a model and keeps a frozen copy beside it. Often only one rank makes such a module."""
    children = [child for child in parent._modules.values() if child is not None]

    def is_copy(copy: nn.Module, model: nn.Module) -> bool:
        return (
            type(copy) is type(model)
            and _number_of(model) < _number_of(parent) < _number_of(copy)
            and {weight.requires_grad for weight in copy.parameters()} == {False}
        )

    return (
        len(children) == 2
        and not parent._parameters
        and any(itertools.starmap(is_copy, itertools.permutations(children)))
    )


def outermost(module: nn.Module) -> nn.Module:
    alive = [each for each in list(_alive.values()) if not _keeps_average(each)]
    parents = {id(child): parent for parent in alive for child in parent._modules.values()}
    while id(module) in parents:
        module = parents.pop(id(module))
    return module


def roots(is_model: Callable[[nn.Module], bool] = lambda _: True) -> list[nn.Module]:
    """The modules that are part of no other and may hold tensors, in the order in which they were made.

    In place of a module that keeps an average come its two parts, unless it `is_model`.
    """
    alive = [each for each in list(_alive.values()) if is_model(each) or not _keeps_average(each)]
    children = {id(child) for parent in alive for child in parent._modules.values()}
    found = [
        each for each in alive if id(each) not in children and (each._modules or each._parameters or each._buffers)
    ]
    return sorted(found, key=_number_of)


def label_of(module: nn.Module) -> str:
    """The type of the model inside any wrappers, and the line that made it."""
    inner = [member for name, member in walk(module) if not name][-1]
    _, line = _made.get(id(inner), (0, ""))
    return f"{type_of(module)} made at {line}"


def owners(tensors: set[int]) -> list[nn.Module]:
    """The modules that hold a parameter with one of these ids."""
    return [module for module in list(_alive.values()) if any(id(p) in tensors for p in module._parameters.values())]


def read_parameter(parameter: Parameter, tensor: Tensor | None) -> tuple[Tensor, Placement | None] | None:
    """The parameter's part of `tensor`, which is its holder or the holder's gradient."""
    if tensor is None or (data := local_data(tensor)) is None:
        return None
    if parameter.span is None:
        return data, parameter.placement or placement_of(tensor, data)
    data, placement = data.flatten()[parameter.span], parameter.placement
    shape = [] if placement is None else [sum(count for _, count in held) for held in placement.held]
    return (data.view(shape), placement) if placement and data.numel() == math.prod(shape) else (data, None)


def parameters_of(model: int, members: Iterable[tuple[str, nn.Module]]) -> list[Parameter]:
    found: dict[int, Parameter] = {}
    unflattened: list[Parameter] = []
    flattened: set[int] = set()
    for prefix, module in members:
        for unflatten in adapters.UNFLATTENERS:
            for part in unflatten(model, module, flattened):
                part.name, part.aliases = _join(prefix, part.name), [_join(prefix, alias) for alias in part.aliases]
                unflattened.append(part)
        for key, tensor in module._parameters.items():
            if tensor is None or id(tensor) in flattened:
                continue
            name = _join(prefix, key)
            if (known := found.get(id(tensor))) is None:
                found[id(tensor)] = Parameter(model, name, tensor, id(module))
                for declare in adapters.PARAMETER_DECLARERS:
                    declare(found[id(tensor)], module)
            elif name != known.name and name not in known.aliases:
                known.aliases.append(name)
    return [*unflattened, *found.values()]
