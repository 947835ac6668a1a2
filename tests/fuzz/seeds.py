"""seeds.py TARGET FOLDER: writes a fuzz target's first inputs, with the function that is named after it."""

import gzip
import json
import re
import sys
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import safetensors.numpy


def tensor_files(folder):
    cube = np.arange(24).reshape(2, 3, 4)
    arrays = {
        "plain": cube.astype("<f4"),
        "fortran": np.asfortranarray(cube.astype(">c8")),
        "scalar": np.array(1, ">i2"),
        "empty": np.zeros((3, 0), "?"),
    }
    for name, array in arrays.items():
        for version in (1, 2, 3):
            with (folder / f"{name}-{version}.npy").open("wb") as file:
                np.lib.format.write_array(file, array, (version, 0))
    np.savez(folder / "stored.npz", **arrays)
    np.savez_compressed(folder / "deflated.npz", **arrays)
    tensors = {"a": arrays["plain"], "b": arrays["empty"], "c": cube.astype("f2")}
    safetensors.numpy.save_file(tensors, folder / "three.safetensors", {"format": "np"})
    (folder / "index.json").write_text(json.dumps({"metadata": {"total_size": 1024}, "weight_map": {"w": "shard"}}))
    chunks = [
        {"file": "shard", "offset": 67, "origin": [0, 0], "extent": [4, 3], "strides": [1, 40]},
        {"file": "", "offset": 8, "origin": [0, 3], "extent": [1, 2], "strides": [0, 2]},
        {"file": None, "offset": 0, "origin": [1, 3], "extent": [3, 2], "strides": [2, 1]},
    ]
    lines = [
        {"name": "w", "dtype": "F32", "shape": [4, 5], "chunks": chunks},
        {"name": "note", "text": "None"},
        {"name": "part", "opaque": "a shard"},
        {"end": True},
    ]
    (folder / "pickle-index").write_text("".join(json.dumps(line) + "\n" for line in lines))


def logs(folder):
    # The tests' logs, in files or raw strings, show the dialects.
    tests = Path(__file__).parents[1]
    samples = [file.read_bytes() for file in sorted(tests.rglob("*.log"))]
    for file in sorted(tests.glob("failure/logs/*_test.cpp")):
        samples += [text for _, text in re.findall(rb'R"(\w*)\((.*?)\)\1"', file.read_bytes(), re.DOTALL)]
    for number, sample in enumerate(samples):
        for start in range(0, len(sample), 4096):
            (folder / f"sample-{number}-{start}").write_bytes(sample[start : start + 8192])
    error = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    g()\nKeyError: <é>\n'
    bar = "\rEpoch 1:  50%|█▌ | 5/10 [00:01<00:01, 4.0it/s]"
    text = f"1: {bar}{bar}\x1b[1;31m{error}\\x1b[0m^[[2K\x1b]0;title\a\ufffd[0m\r\n"
    junit = (
        '<?xml version="1.0"?><!DOCTYPE testsuites><testsuites><testsuite name="pytest">'
        '<testcase classname="tests.test_a.TestB" name="test_c[1]" file="tests/test_a.py">'
        f'<failure message="a&#10;b" type="KeyError">#x1B[31m{escape(error)}</failure>'
        f"<system-err><![CDATA[{text}]]></system-err></testcase></testsuite></testsuites>"
    )
    for name, content in {"text": text, "junit": junit}.items():
        for encoding in ("utf-8", "utf-16", "utf-16-be", "utf-32"):
            (folder / f"{name}-{encoding}").write_bytes(content.encode(encoding))
        (folder / f"{name}.gz").write_bytes(gzip.compress(content.encode(), 0, mtime=0) * 2)


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir(parents=True, exist_ok=True)
    globals()[sys.argv[1]](Path(sys.argv[2]))
