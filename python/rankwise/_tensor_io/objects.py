"""Unpickle a checkpoint that holds objects of any class, with an inert record in the place of each."""

import _compat_pickle
import hashlib
import importlib
import pickle
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeGuard

import torch
from torch import _weights_only_unpickler as weights_only

_NUMPY_TYPES = {
    "b1": torch.bool, "f2": torch.float16, "f4": torch.float32, "f8": torch.float64, "c8": torch.complex64,
    "c16": torch.complex128, "i1": torch.int8, "i2": torch.int16, "i4": torch.int32, "i8": torch.int64,
    "u1": torch.uint8, "u2": torch.uint16, "u4": torch.uint32, "u8": torch.uint64,
}  # fmt: skip
_CONTAINERS = (dict, OrderedDict, Counter, list, set)


class Record:
    """What a pickle says of one object. The class or function that it names is never imported."""

    origin = ""
    arguments: tuple[Any, ...]
    state: Any
    contents: dict[Any, Any]  # Its items, if it is a mapping or a list.

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments, record.state, record.contents = (*arguments, *keywords.values()), None, {}
        return record

    def __call__(self, *arguments: Any) -> "Record":
        return type(self)(self, *arguments)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.contents[key] = value

    def append(self, value: Any) -> None:
        self.contents[len(self.contents)] = value

    def __repr__(self) -> str:
        return f"{self.origin}{[each for each in self.arguments if isinstance(each, int | str)]}"

    @property
    def kind(self) -> str:
        """The object's class. Older protocols pass it to a function that makes the object."""
        first = self.arguments[0] if self.arguments else None
        return first.origin if is_unloaded_class(first) else self.origin

    def fields(self) -> Iterator[tuple[Any, Any]]:
        """Its arguments and attributes. Those of a module are named as in its state_dict."""
        yield from enumerate(self.arguments)
        states = self.state if type(self.state) is tuple and len(self.state) == 2 else [self.state]
        if not all(state is None or isinstance(state, dict) for state in states):
            yield "state", self.state
            return
        for key, value in (item for state in states if state for item in state.items()):
            is_of_module = key in ("_modules", "_parameters", "_buffers") and isinstance(value, dict)
            yield from value.items() if is_of_module else [(key, value)]


def _numpy_tensor(dtype: Any, data: Any, shape: Any, is_by_columns: bool) -> torch.Tensor | None:
    is_plain = isinstance(dtype, Record) and isinstance(data, bytes | bytearray) and dtype.state[1] != ">"
    if not is_plain or (known := _NUMPY_TYPES.get(dtype.arguments[0])) is None:
        return None
    flat = torch.frombuffer(bytearray(data), dtype=known) if data else torch.empty(0, dtype=known)
    return flat.view(shape[::-1]).permute(*reversed(range(len(shape)))) if is_by_columns and shape else flat.view(shape)


def value_of(record: Record) -> Any:
    """A tensor, text or a container for the classes whose pickles are known. Otherwise the record itself."""
    name, arguments = re.sub(r"^numpy\._?core\.\w+", "numpy", record.origin), record.arguments
    tensor = None
    if name == "numpy.scalar" and len(arguments) == 2:
        tensor = _numpy_tensor(*arguments, (), False)
    elif name == "numpy._reconstruct" and type(record.state) is tuple and len(record.state) == 5:
        _, shape, dtype, is_by_columns, data = record.state
        tensor = _numpy_tensor(dtype, data, shape, is_by_columns)
    elif name == "numpy._frombuffer" and len(arguments) == 4:
        tensor = _numpy_tensor(arguments[1], arguments[0], arguments[2], arguments[3] == "F")
    elif re.fullmatch(r"pathlib\..*Path|torch\.torch_version\.TorchVersion", name):
        return "/".join(map(str, arguments)).replace("//", "/")
    elif name in ("collections.defaultdict", "collections.deque"):
        return record.contents
    return record if tensor is None else tensor


def is_unloaded_class(value: Any) -> TypeGuard[type[Record]]:
    return isinstance(value, type) and issubclass(value, Record)


def text_of(value: Any) -> str:
    """As `repr`, but with a set in order, and a class under the name that the pickle gave it."""
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(repr, value))) + "}"
    return value.origin if is_unloaded_class(value) else repr(value)


def digest_of(values: list[tuple[str, Any]]) -> str:
    """Of the parts of an object that are no tensors. The first is the object itself, whose name does not count."""
    lines = sorted(f"{name.removeprefix(values[0][0])}={text_of(value)}" for name, value in values)
    return hashlib.blake2b("\n".join(lines).encode(errors="backslashreplace"), digest_size=16).hexdigest()


def _rebuild_subclass(rebuild: Callable[..., Any], cls: Any, arguments: tuple[Any, ...], state: Any) -> Any:
    """A tensor of an unknown subclass is a plain one, or if it wraps others, a record of those."""
    if not is_unloaded_class(cls):
        return torch._tensor._rebuild_from_type_v2(rebuild, cls, arguments, state)
    if rebuild is not torch._utils._rebuild_wrapper_subclass:
        return rebuild(*arguments)
    record = cls()
    record.state = state
    return record


class Unpickler(pickle._Unpickler):
    """Calls only what `torch.load(weights_only=True)` would, and changes only what that would change."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    metastack: list[list[Any]]

    def find_class(self, module: str, name: str) -> Any:
        module, name = _compat_pickle.NAME_MAPPING.get((module, name), (module, name))
        origin = f"{_compat_pickle.IMPORT_MAPPING.get(module, module)}.{name}"
        if origin == "torch._tensor._rebuild_from_type_v2":
            return _rebuild_subclass
        if origin.startswith("torch.distributed.tensor."):  # Adds DTensor to the safe globals, and is slow.
            importlib.import_module("torch.distributed.tensor")
        known = weights_only._get_allowed_globals() | weights_only._get_user_allowed_globals()
        # The legacy format compares a module's class with its source, which must not be found under this name.
        return known[origin] if origin in known else type("Unloaded", (Record,), {"origin": origin})

    def load_build(self) -> None:
        target = self.stack[-2]
        if isinstance(target, Record):
            target.state = self.stack.pop()
        elif type(target) in (OrderedDict, torch.Tensor, torch.nn.Parameter, *weights_only._get_safe_globals()):
            super().load_build()  # type: ignore[misc]
        else:
            raise pickle.UnpicklingError(f"it sets the attributes of a {type(target).__name__}")

    dispatch[pickle.BUILD[0]] = load_build


def _only_on_containers(opcode: bytes, target_of: Callable[[Unpickler], Any]) -> None:
    def load(unpickler: Unpickler) -> None:
        if type(target := target_of(unpickler)) not in _CONTAINERS and not isinstance(target, Record):
            raise pickle.UnpicklingError(f"it adds items to a {type(target).__name__}")
        pickle._Unpickler.dispatch[opcode[0]](unpickler)  # type: ignore[arg-type]

    Unpickler.dispatch[opcode[0]] = load


_only_on_containers(pickle.APPEND, lambda unpickler: unpickler.stack[-2])
_only_on_containers(pickle.SETITEM, lambda unpickler: unpickler.stack[-3])
for _opcode in (pickle.APPENDS, pickle.SETITEMS, pickle.ADDITEMS):
    _only_on_containers(_opcode, lambda unpickler: unpickler.metastack[-1][-1])


def load(file: Any, **options: Any) -> Any:
    """With `Unpickler`, this makes the module a `pickle_module` for torch.load."""
    return Unpickler(file, **options).load()
