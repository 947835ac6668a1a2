import hashlib
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("driver", "conformance")

# Programs put Unix sockets in TMPDIR, and a socket's path has at most 107 bytes. pytest's own folders can be longer.
SHORT_ROOT = "RANKWISE_TESTS_TMP"


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would the programs that the tests interrupt.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if SHORT_ROOT not in os.environ:
        root = os.environ[SHORT_ROOT] = tempfile.mkdtemp(prefix="rw-", dir="/tmp")
        owner = os.getpid()
        config.add_cleanup(lambda: os.getpid() == owner and shutil.rmtree(root, ignore_errors=True))


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has an empty current folder and a temporary folder of its own, and talks over loopback only."""
    temporary = Path(os.environ[SHORT_ROOT], hashlib.sha256(os.fsencode(tmp_path)).hexdigest()[:12])
    for folder in tmp_path / "cwd", temporary:
        folder.mkdir(exist_ok=True)  # The ranks of a test share it.
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for name in ("RANK", "WORLD_SIZE", "RANKWISE_NO_SANDBOX"):
        monkeypatch.delenv(name, raising=False)
