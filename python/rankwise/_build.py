"""Whether the installed PyTorch is the one that Rankwise was built for, and how to build it again."""

import os
import sys
from importlib.util import find_spec

from rankwise import _built


class WrongTorch(ImportError):
    """The part of Rankwise that links LibTorch cannot be loaded."""


def mismatch(installed: str) -> str | None:
    """The error message if the versions differ. Builds of one release for different accelerators are compatible."""
    if installed.partition("+")[0] == _built.TORCH.partition("+")[0]:
        return None
    return (
        f"Rankwise was built for PyTorch {_built.TORCH}, but {installed} is installed. "
        f"Build it again with: {_rebuild_command()}"
    )


def installed_mismatch() -> str | None:
    """As `mismatch` for the installed PyTorch, without the seconds that importing it takes."""
    package = find_spec("torch")
    if package is None or package.origin is None:
        return f"PyTorch is not installed for {sys.executable}. Rankwise was built for PyTorch {_built.TORCH}."
    variables: dict[str, object] = {}
    with open(os.path.join(os.path.dirname(package.origin), "version.py"), encoding="utf-8") as file:
        exec(file.read(), variables)
    return mismatch(str(variables["__version__"]))


def _rebuild_command() -> str:
    import importlib.metadata
    import json
    import re
    import shlex
    from urllib.parse import unquote, urlsplit

    # The source that pip installed from: https://packaging.python.org/specifications/direct-url-data-structure/
    try:
        origin = json.loads(importlib.metadata.distribution("rankwise").read_text("direct_url.json") or "{}")
    except importlib.metadata.PackageNotFoundError:
        origin = {}
    is_editable = origin.get("dir_info", {}).get("editable", False)
    if prefix := re.match(r"(.*)/lib/rankwise/python/", __file__):
        folder = ["cmake", "-S", _built.SOURCE, "-B", "NEW_FOLDER", f"-DPython_EXECUTABLE={sys.executable}"]
        return f"{shlex.join(folder)}; then build that folder, and install it with --prefix {shlex.quote(prefix[1])}"
    if is_editable and sys.prefix == os.path.join(_built.SOURCE, ".venv"):
        return shlex.join(["make", "-C", _built.SOURCE, "clean", "all"])
    if vcs := origin.get("vcs_info"):
        source = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    elif "dir_info" in origin:
        source = unquote(urlsplit(origin["url"]).path)
    elif os.path.exists(os.path.join(_built.SOURCE, "pyproject.toml")):
        source = _built.SOURCE
    else:
        source = "FOLDER_OF_RANKWISE_SOURCE"
    pip = [sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-deps", "--no-cache-dir"]
    return shlex.join([*pip, *["--editable"] * is_editable, source])
