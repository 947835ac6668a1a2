"""On PYTHONPATH while a program is recorded, so that the Python processes that it starts are recorded too."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec


def _boot() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    hidden = PathFinder.find_spec("sitecustomize", [folder for folder in sys.path if os.path.abspath(folder) != here])
    if hidden is not None and hidden.loader is not None:
        hidden.loader.exec_module(module_from_spec(hidden))
    # A helper that runs under some other Python has no Rankwise, and is left alone.
    if "RANKWISE_RECORD" in os.environ and find_spec("rankwise") is not None:
        from rankwise._program import arm

        arm()


_boot()
