import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from manual import ROOT


@pytest.mark.parametrize(
    ("file", "line", "says"),
    [
        ("src/trace/new.cpp", '#include "tensor/view.hpp"\n#include <compare>', ""),
        ("src/trace/new.cpp", '#include "blame/story.hpp"', "src/blame is not below src/trace"),
        ("src/trace/new.cpp", '#include "report/report.hpp"', "src/report is not below src/trace"),
        ("src/rpc/new.cpp", "#include <rankwise/mesh.hpp>", "src/parallel is not below src/rpc"),
        ("src/run/preload/new.cpp", "#include <c10/core/Device.h>", "src/run must do without LibTorch"),
        ("src/cli/new.cpp", '#include "comm/wire.hpp"', "src/cli must do without LibTorch"),
        ("src/comm/new.cpp", "#include <pybind11/stl.h>", "only src/bindings may use Python"),
        ("include/rankwise/new.hpp", '#include "tensor/view.hpp"', "cannot include a private one"),
        ("src/new/new.cpp", "", "src/new: it must both exist and have a row"),
    ],
)
def test_an_include_is_judged_by_the_table(file, line, says):
    for folder in "src", "include", "docs":
        shutil.copytree(ROOT / folder, folder)
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(line)
    done = subprocess.run([sys.executable, ROOT / "tools/check_layers.py", "."], capture_output=True, text=True)
    assert done.returncode == bool(says) and says in done.stderr, done.stderr
