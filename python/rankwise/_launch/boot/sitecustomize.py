"""On PYTHONPATH while a job runs, so that its Python processes keep evidence or are recorded, however they start."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec


def _run_hidden() -> None:
    """Run the sitecustomize that this one hides. Any that come earlier on the path have run already."""
    folders = [os.path.abspath(folder) for folder in sys.path]
    here = os.path.dirname(os.path.abspath(__file__))
    later = folders[folders.index(here) :] if here in folders else folders
    hidden = PathFinder.find_spec("sitecustomize", [folder for folder in later if folder != here])
    if hidden is not None and hidden.loader is not None:
        module = sys.modules["sitecustomize"] = module_from_spec(hidden)
        hidden.loader.exec_module(module)


def _arm() -> None:
    # A child process may run under another Python that has no Rankwise. It is left alone.
    package = find_spec("rankwise")
    if package is None or package.origin is None:
        return
    if os.environ.get("RANKWISE_EVIDENCE"):
        from rankwise._failure import hooks

        hooks.arm()
    if "RANKWISE_EXPLAIN" in os.environ:
        from rankwise._testing import failed_comparisons

        failed_comparisons.arm()
    if "RANKWISE_RECORD" in os.environ:
        from rankwise._launch import program

        program.arm()


try:
    _run_hidden()
finally:
    _arm()
