"""Writes and configures small CMake projects in the current folder."""

from pathlib import Path

from driver import run_with_tools


def succeed(*command: object) -> str:
    done = run_with_tools(*command)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def fail(*command: object) -> str:
    """The command's output, without the line breaks that CMake puts in its messages."""
    done = run_with_tools(*command)
    assert done.returncode != 0, done.stdout + done.stderr
    return " ".join((done.stdout + done.stderr).split())


def write_files(files: dict[str, str], folder: str | Path = ".") -> None:
    for name, text in files.items():
        file = Path(folder, name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)


def configure(source: str | Path, *options: str) -> None:
    succeed("cmake", "-S", source, "-B", "out", "-G", "Ninja", *options)
