"""Print the translation units that cover the given sources, the slowest first: lint_units.py BUILD SOURCE...

The build compiles sources in batches, and so should clang-tidy. A source that no unit covers is an error.
"""

import json
import re
import sys
from pathlib import Path


def sources_of(unit: Path) -> set[Path]:
    if unit.parent.name != "Unity":
        return {unit}
    return {(unit.parent / name).resolve() for name in re.findall(r'^#include "(.+)"$', unit.read_text(), re.MULTILINE)}


def units_for(build: Path, sources: set[Path]) -> list[Path]:
    commands = json.loads((build / "compile_commands.json").read_text())
    has_torch = {Path(entry["file"]).resolve(): "torch/csrc" in entry["command"] for entry in commands}
    covered = {unit: sources_of(unit) for unit in has_torch}
    left, chosen = set(sources), []
    for unit in sorted(covered, key=lambda unit: (has_torch[unit], len(covered[unit])), reverse=True):
        if covered[unit] & left:
            left -= covered[unit]
            chosen.append(unit)
    if left:
        sys.exit(f"No target compiles {', '.join(sorted(map(str, left)))}")
    return chosen


if __name__ == "__main__":
    print(*units_for(Path(sys.argv[1]), {Path(name).resolve() for name in sys.argv[2:]}), sep="\n")
