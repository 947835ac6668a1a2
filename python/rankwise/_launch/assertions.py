"""Let a recorded program go on after a failed assertion, once it has called a model, so that it can be compared."""

import ast
import builtins
import functools
import os
import runpy
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from rankwise._launch.imports import after_import

HANDLER = "__rankwise_failed_assertion__"
COMPARISONS = {
    "torch.testing": ("assert_close", "assert_allclose"),
    "rankwise._testing.assert_close": ("assert_close",),
    "numpy.testing": ("assert_allclose", "assert_almost_equal", "assert_array_almost_equal", "assert_array_equal"),
}
TEST_CASES = ("unittest.case", "torch.testing._internal.common_utils")
METHODS = ("Equal", "NotEqual", "True", "False", "AlmostEqual", "Less", "LessEqual", "Greater", "GreaterEqual")
LIBRARIES = (os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__)))

_depth = 0


def _is_own(file: str) -> bool:
    return "-packages" + os.sep not in file and not file.startswith((*LIBRARIES, "<"))


def _go_on(error: AssertionError) -> None:
    """An assertion before the first model call guards the program's settings, and is raised again."""
    session = getattr(sys.modules.get("rankwise._record.current"), "session", None)
    if _depth > 0 or session is None or not session.trace.is_open:
        raise error
    frames = [frame for frame in traceback.extract_stack() if _is_own(frame.filename)]
    lines = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_own(frame.filename)] or frames
    place = f"{os.path.basename(lines[-1].filename)}:{lines[-1].lineno}" if lines else "an unknown line"
    text = f"{place}: {str(error).partition(chr(10))[0] or 'AssertionError'}"
    session.trace.note_fact("failed_assertion", text.encode("utf-8", "backslashreplace").decode())


class _Lenient(ast.NodeTransformer):
    def visit_Assert(self, node: ast.stmt) -> ast.stmt:
        guarded: Any = ast.parse(f"try: pass\nexcept AssertionError as __failed__: {HANDLER}(__failed__)").body[0]
        for part in ast.walk(guarded):
            ast.copy_location(part, node)
        guarded.body = [node]
        return guarded  # type: ignore[no-any-return]

    def visit_Raise(self, node: ast.Raise) -> ast.stmt:
        return self.visit_Assert(node) if node.exc and ast.unparse(node.exc).startswith("AssertionError") else node


def _compile(source: bytes, file: str, *_: object) -> CodeType:
    return compile(_Lenient().visit(ast.parse(source, file)), file, "exec", dont_inherit=True)


def _lenient(assertion: Callable[..., Any]) -> Callable[..., Any]:
    """One assertion may be made of others, and expect them to fail."""

    @functools.wraps(assertion)
    def goes_on(*args: Any, **kwargs: Any) -> None:
        global _depth
        try:
            _depth += 1
            try:
                assertion(*args, **kwargs)
            finally:
                _depth -= 1
        except AssertionError as error:
            _go_on(error)

    return goes_on


def _replace(names: tuple[str, ...], owner: object) -> None:
    for name in names:
        if name in vars(owner):
            setattr(owner, name, _lenient(getattr(owner, name)))


def _replace_methods(module: ModuleType) -> None:
    _replace(tuple(f"assert{name}" for name in METHODS), module.TestCase)


def install() -> None:
    get_code = SourceFileLoader.get_code

    def get_lenient_code(self: SourceFileLoader, name: str) -> CodeType | None:
        return _compile(self.get_data(self.path), self.path) if _is_own(self.path) else get_code(self, name)

    SourceFileLoader.get_code = get_lenient_code  # type: ignore[method-assign, assignment]
    vars(runpy)["compile"] = _compile
    setattr(builtins, HANDLER, _go_on)
    # pytest would compile the tests itself.
    os.environ["PYTEST_ADDOPTS"] = f"{os.environ.get('PYTEST_ADDOPTS', '')} --assert=plain"
    for module, names in COMPARISONS.items():
        after_import(module, functools.partial(_replace, names))
    for module in TEST_CASES:
        after_import(module, _replace_methods)
