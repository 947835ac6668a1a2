"""PyTorch's C types that are constructed with a device: torch.device itself, Generator, Stream and Event.

They cannot be replaced by other classes, because PyTorch compares types by identity. Their `__new__` is replaced.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from rankwise._record.devices import mapping, streams
from rankwise._record.patching import never_compiled

# From CPython's typeslots.h and object.h.
NEW_SLOT = 65
IMMUTABLE = 1 << 8
FLAGS_OFFSET = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)

Create = Callable[[type, tuple[Any, ...], dict[str, Any]], Any]


def _original_new(cls: type) -> Create:
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.py_object, ctypes.py_object)
    create = signature(get_slot(cls, NEW_SLOT))
    return lambda *arguments: create(*map(ctypes.py_object, arguments))


def _set_new(cls: type, new: Callable[..., Any]) -> None:
    flags = ctypes.c_ulong.from_address(id(cls) + FLAGS_OFFSET)
    # An interpreter with another layout of types keeps PyTorch's constructor, and so its error for a missing device.
    if flags.value != cls.__flags__:
        return
    immutable = flags.value & IMMUTABLE
    flags.value &= ~IMMUTABLE
    cls.__new__ = staticmethod(never_compiled(new))  # type: ignore[method-assign]
    flags.value |= immutable


def _accept_bare_index() -> None:
    create = _original_new(torch.device)

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(args[0]) is int:
            args = ("cuda", *args)
        return create(cls, args, kwargs)

    _set_new(torch.device, new)


def _map_device_argument(base: type, stand_in: type | None = None) -> None:
    create = _original_new(base)

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if stand_in is not None and cls is base and mapping.called_by_program():
            return stand_in()
        if "device" in kwargs:
            kwargs["device"] = mapping.mapped(kwargs["device"])
        return create(cls, (*map(mapping.mapped, args[:1]), *args[1:]), kwargs)

    _set_new(base, new)


def install() -> None:
    _map_device_argument(torch.Generator)
    if mapping.target == "cpu":
        _accept_bare_index()
        _map_device_argument(torch.Stream, streams.Stream)
        _map_device_argument(torch.Event, streams.Event)
    else:
        _map_device_argument(torch.Stream)
        _map_device_argument(torch.Event)
