"""Find shadows: copies of a model's weights that the program keeps in a list or a dict, as many averages are."""

import functools
import sys
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from rankwise._record import models, sources
from rankwise._record.layout import Parameter
from rankwise._record.tensors import local_data

# Far enough to reach an attribute of a callback in a trainer's list.
MAX_DEPTH = 3
MAX_LIST_LENGTH = 32

Reader = Callable[[], object]


@dataclass
class Shadow:
    label: str  # The variable, or the class and its attribute.
    read: Reader  # The program may put another list or dict in the place of the first.
    names: dict[Any, str]  # By index or key, the name of the parameter.

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        container = self.read()
        entries = dict(enumerate(container)) if isinstance(container, list) else container
        for key, name in self.names.items():
            if isinstance(entries, dict) and isinstance(tensor := entries.get(key), Tensor):
                yield name, tensor


def _variable(frame: FrameType, name: str) -> object:
    return frame.f_locals.get(name, frame.f_globals.get(name))


def _attributes_of(owner: object) -> dict[str, Any]:
    """Like all of this search, it must not call a proxy's or a lazy object's `__getattr__`, as `isinstance` does."""
    try:
        attributes = object.__getattribute__(owner, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return attributes if type(attributes) is dict else {}


def _places() -> Iterator[tuple[str, Reader]]:
    """The program's variables, and the attributes of what the callers' variables lead to."""
    pending: deque[tuple[Any, int]] = deque()
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if sources.is_own(frame.f_code.co_filename):
            for name, value in (frame.f_globals | dict(frame.f_locals)).items():
                pending.append((value, 0))
                yield name, functools.partial(_variable, frame, name)
        elif not frame.f_code.co_filename.startswith(sources.LIBRARIES):
            pending.append((frame.f_locals.get("self"), 0))
    seen: set[int] = set()
    while pending:
        owner, depth = pending.popleft()
        kind = type(owner)
        if id(owner) in seen or depth >= MAX_DEPTH or issubclass(kind, type | ModuleType | FunctionType | Tensor):
            continue
        seen.add(id(owner))
        if kind is list:
            pending.extend((each, depth + 1) for each in owner[:MAX_LIST_LENGTH])
        attributes = _attributes_of(owner)
        for name, value in list(attributes.items()):
            pending.append((value, depth + 1))
            yield f"{kind.__name__}.{name}", functools.partial(attributes.get, name)


def label_of(tensor: Tensor) -> str:
    """The first variable or attribute that holds `tensor`, or "" if none is found."""
    return next((label for label, read in _places() if read() is tensor), "")


def _is_copy(value: Any, parameter: Parameter, needs_values: bool) -> bool:
    if not issubclass(type(value), Tensor) or value is parameter.holder:
        return False
    data, weight = local_data(value), local_data(parameter.holder)
    if data is None or weight is None or value.shape != parameter.holder.shape or data.shape != weight.shape:
        return False
    is_same_memory = data.numel() > 0 and data.data_ptr() == weight.data_ptr()
    return not is_same_memory and (not needs_values or data.equal(weight.to(data)))


def _names_in(container: object, parameters: list[Parameter], needs_values: bool) -> dict[Any, str]:
    """A dict has the weights by name, perhaps with a prefix. A list has all of them, or the trained ones, in order."""
    if type(container) is list:
        for listed in (parameters, [p for p in parameters if p.is_trained]):
            pairs = zip(container, listed, strict=False)
            if len(container) == len(listed) and all(_is_copy(each, p, needs_values) for each, p in pairs):
                return {index: p.name for index, p in enumerate(listed)}
    elif issubclass(type(container), dict):
        entries: Any = container
        for prefix in ("", "module.", "_orig_mod.", "_orig_mod.module."):
            named = {prefix + p.name: p for p in parameters if dict.__contains__(entries, prefix + p.name)}
            if named and all(_is_copy(entries[key], p, needs_values) for key, p in named.items()):
                return {key: p.name for key, p in named.items()}
    return {}


def find(parameters: list[Parameter], needs_values: bool) -> list[Shadow]:
    """A shadow begins with the weights' values, unless it was loaded. Other tensors may be rightly a rank's own."""
    plain = [parameter for parameter in parameters if parameter.span is None]
    found: dict[tuple[str, int], Shadow] = {}
    labels: Counter[str] = Counter()
    for label, read in _places():
        if (label, id(container := read())) not in found and (names := _names_in(container, plain, needs_values)):
            labels[label] += 1
            found[label, id(container)] = Shadow(label + f"#{labels[label]}" * (labels[label] > 1), read, names)
    return list(found.values())


def copies_of(parameters: list[Parameter]) -> dict[str, list[Tensor]]:
    """By name, the local data of the parameters' equals in shadows, and in modules that have an equal of each."""
    found = [entry for shadow in find(parameters, True) for entry in shadow.tensors()]
    for root in models.roots():
        members = list(models.walk(root))
        weights = {each.name: each.holder for each in models.parameters_of(-1, members)}
        for prefix in {f"{name}.".lstrip(".") for name, _ in members}:
            if all(p.span is None and _is_copy(weights.get(prefix + p.name), p, True) for p in parameters):
                found += [(p.name, weights[prefix + p.name]) for p in parameters]
    copies: dict[str, list[Tensor]] = {}
    for name, tensor in found:
        if (data := local_data(tensor)) is not None:
            copies.setdefault(name, []).append(data)
    return copies
