import re
import shutil
from pathlib import Path

import pytest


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
