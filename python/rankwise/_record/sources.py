"""Source lines of the program, for reports and to know a place in it again in another run."""

import functools
import glob
import os
import sys
import traceback
from types import FrameType

import torch

TORCH = os.path.dirname(torch.__file__)
LIBRARIES = (TORCH + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
# `pip install --target` gives its folder any name.
_INSTALLED = tuple(
    folder + os.sep
    for folder in sys.path
    if folder.endswith("-packages") or (os.path.isabs(folder) and glob.glob("*.dist-info", root_dir=folder))
)
# Often only one rank wraps its loader in one of these.
PROGRESS_BARS = ("tqdm", "rich", "fastprogress", "alive_progress", "progressbar")
_STANDARD = os.path.dirname(os.__file__) + os.sep


def is_standard(file: str) -> bool:
    return file.startswith("<") or (file.startswith(_STANDARD) and not file.startswith(_INSTALLED))


@functools.cache
def is_own(file: str) -> bool:
    """Whether `file` is the program's own code. A program may be an installed package, run with `-m`."""
    package = (getattr(sys.modules["__main__"], "__package__", None) or "").partition(".")[0]
    is_in_package = bool(package) and file.startswith(tuple(os.path.join(folder, package) for folder in _INSTALLED))
    return (
        not is_standard(file) and not file.startswith(LIBRARIES) and (is_in_package or not file.startswith(_INSTALLED))
    )


def _is_progress_bar(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in PROGRESS_BARS


def line_outside_torch() -> str:
    """The innermost line that is not PyTorch's or a progress bar's, as in "train.py:41"."""
    stack = traceback.walk_stack(sys._getframe())
    frames = ((frame.f_code.co_filename, line) for frame, line in stack if not _is_progress_bar(frame))
    lines = (f"{os.path.basename(file)}:{line}" for file, line in frames if not file.startswith((*LIBRARIES, "<")))
    return next(lines, "")


def constructs_module(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), torch.nn.Module)


def own_line(outside_constructors: bool = False) -> str:
    """The innermost line of the program's own code, or else as `line_outside_torch`."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if is_own(frame.f_code.co_filename) and not (outside_constructors and constructs_module(frame)):
            return f"{os.path.basename(frame.f_code.co_filename)}:{line}"
    return line_outside_torch()
