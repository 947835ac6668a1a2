"""Run code once the program has imported a module, without importing it for the program."""

from __future__ import annotations

import sys
from importlib.util import find_spec

# Every Python process of a job imports this module at start-up, where importlib.abc would be the slowest step.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.abc import Loader, MetaPathFinder
    from importlib.machinery import ModuleSpec
    from types import ModuleType

    Callback = Callable[[ModuleType], None]
else:
    Loader = MetaPathFinder = object


class _Notifier(Loader):
    def __init__(self, spec: ModuleSpec, loader: Loader, done: Callback) -> None:
        self._spec, self._loader, self._done = spec, loader, done

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._done(module)


class _Watcher(MetaPathFinder):
    def __init__(self, name: str, callback: Callback) -> None:
        self._name, self._callback, self._searching = name, callback, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Notifier(spec, spec.loader, self._done)
        return spec

    def _done(self, module: ModuleType) -> None:
        # Make a new list, because an outer import may be iterating over the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        self._callback(module)


def after_import(name: str, callback: Callback) -> None:
    """Call `callback` with the module `name`: now if it is imported, or else as soon as it is."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path = [_Watcher(name, callback), *sys.meta_path]


def is_instance(value: object, module: str, name: str) -> bool:
    """Whether `value` is of the class `name` in `module`. It cannot be if the program has not imported that module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
