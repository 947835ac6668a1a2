"""Let a program import a package of GPU kernels that is not installed, as long as it never calls it.

Programs often import such a package at the top of a file, and have an option that avoids it. One that catches the
ImportError has a fallback of its own, and still gets the error. Nothing is added to `sys.modules`, so code that looks
for the package does not find it.
"""

import ast
import builtins
import linecache
import sys
from types import FrameType
from typing import Any, NoReturn

from rankwise._record.patching import replaces

# These cannot be installed or imported without CUDA.
PACKAGES = frozenset(
    """
    amp_C apex causal_conv1d deep_ep deep_gemm flash_attn flash_attn_3 flash_attn_interface flashinfer grouped_gemm
    mamba_ssm transformer_engine xformers
    """.split()  # noqa: SIM905
)


class _Absent(type):
    """A module, function or class of such a package. It is a class so that annotations and subclasses can name it."""

    def __getattr__(cls, name: str) -> "_Absent":
        if name.startswith("__") or cls.__module__ != __name__:
            raise AttributeError(name)
        return _Absent(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"--device cpu cannot run {cls.__name__}, which needs a GPU; switch it off in the program")


def _is_guarded(frame: FrameType) -> bool:
    """Whether the frame's current line is in the body of a `try` with handlers, or of `with suppress(...)`."""
    for node in ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))):
        if isinstance(node, ast.Try | ast.With) and node.lineno <= frame.f_lineno <= (node.body[-1].end_lineno or 0):
            catches = node.handlers if isinstance(node, ast.Try) else "suppress" in ast.unparse(node.items[0])
            if catches:
                return True
    return False


def _is_required(frame: FrameType | None) -> bool:
    """Whether the import is at the top level of a module, and no module that leads to it would catch its error."""
    if frame is None or frame.f_code.co_name != "<module>":
        return False
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("importlib", "_frozen_importlib", __name__)):
            if _is_guarded(frame):
                return False
            # A handler further out is for the program's errors in general.
            if module == "__main__" or frame.f_code.co_name != "<module>":
                break
        frame = frame.f_back
    return True


def install() -> None:
    load = builtins.__import__

    @replaces(builtins, "__import__")
    def imported(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        try:
            return load(name, globals, locals, fromlist, level)
        except ImportError:
            package = name.partition(".")[0]
            if level or package not in PACKAGES or not _is_required(sys._getframe(1)):
                raise
            return _Absent(name if fromlist else package, (), {})
