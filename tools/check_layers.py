"""Hold the includes of each folder of src/ to the layers in docs/architecture.md: check_layers.py [ROOT]"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROW = re.compile(r"^\| (\d+) \| `src/(\w+)` \|.*\| (yes|no) \|$", re.MULTILINE)
INCLUDE = re.compile(r'^\s*#\s*include\s*([<"])([^>"]+)[>"]')
TORCH = ("ATen/", "c10/", "torch/")
PYTHON = ("pybind11/", "Python.h", "torch/python.h", "torch/extension.h", "torch/csrc/utils/pybind.h")
# The folder that implements each public header, where its name does not say so.
PUBLIC = {"comm": "comm", "compare": "testing", "gtest": "testing", "gtest_ranks": "ranktest", "rpc": "rpc"}
PUBLIC |= {"rpc_codec": "rpc", "schedule": "schedule"}


def owner(header: str) -> str:
    """The folder that a project header belongs to."""
    folder = header.partition("/")[0] if "/" in header else ""
    return PUBLIC.get(Path(header).stem, "parallel") if folder == "rankwise" else folder


def objection(folder: str, header: str, layers: dict[str, tuple[int, bool]]) -> str | None:
    layer, has_torch = layers[folder]
    if header.startswith(PYTHON):
        return None if folder == "bindings" else "only src/bindings may use Python"
    used = owner(header)
    if not has_torch and (header.startswith(TORCH) or layers.get(used, (0, False))[1]):
        return f"src/{folder} must do without LibTorch"
    if used != folder and used in layers and layers[used][0] >= layer:
        return f"src/{used} is not below src/{folder}"
    return "includes are written from src/" if header.startswith("..") else None


def faults(root: Path) -> Iterator[str]:
    table = ROW.findall((root / "docs/architecture.md").read_text())
    layers = {folder: (int(layer), torch == "yes") for layer, folder, torch in table}
    for folder in sorted({path.name for path in (root / "src").iterdir()} ^ set(layers)):
        yield f"src/{folder}: it must both exist and have a row in docs/architecture.md"
    for base in root / "src", root / "include":
        for path in sorted(base.rglob("*.[ch]pp")):
            folder = owner(path.relative_to(base).as_posix())
            for number, line in enumerate(path.read_text().splitlines(), 1):
                if not (found := INCLUDE.match(line)) or folder not in layers:
                    continue
                header = found[2]
                if base.name == "include" and found[1] == '"' and not header.startswith("rankwise/"):
                    yield f"{path.relative_to(root)}:{number}: {header}: a public header cannot include a private one"
                elif reason := objection(folder, header, layers):
                    yield f"{path.relative_to(root)}:{number}: {header}: {reason}"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1])) or None)
