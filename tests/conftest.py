import pytest

pytest.register_assert_rewrite("driver", "conformance")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has an empty current folder and a temporary folder of its own, and talks over loopback only."""
    for name in ("cwd", "tmp"):
        (tmp_path / name).mkdir(exist_ok=True)  # The ranks of a test share it.
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for name in ("RANK", "WORLD_SIZE", "RANKWISE_NO_SANDBOX"):
        monkeypatch.delenv(name, raising=False)
