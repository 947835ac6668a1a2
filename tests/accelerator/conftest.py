import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def gpu():
    """Asks in another process, since no fork of this one could use a driver that it has started."""
    probe = "import torch; raise SystemExit(not torch.cuda.is_available())"
    if subprocess.run([sys.executable, "-c", probe]).returncode != 0:
        pytest.exit(f"make test-accelerator needs an NVIDIA GPU, and the PyTorch of {sys.executable} finds none", 1)


@pytest.fixture
def for_gpu(tmp_path):
    """Copies a folder of programs for the CPU, with their device and backend changed."""

    def copy(folder):
        copied = Path(shutil.copytree(folder, tmp_path / folder.name))
        for file in copied.glob("*.py"):
            text = file.read_text().replace('"cpu"', '"cuda"').replace('"gloo"', '"nccl"')
            file.write_text(
                re.sub(r"^(?=[a-z]\w* = |def |class |@|with )", "import on_gpu\n", text, count=1, flags=re.M)
            )
        shutil.copy(Path(__file__).with_name("on_gpu.py"), copied)
        return copied

    return copy
