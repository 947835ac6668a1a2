"""seeds.py TARGET FOLDER: writes a fuzz target's first inputs, with the function that is named after it."""

import json
import sys
from pathlib import Path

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


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir(parents=True, exist_ok=True)
    globals()[sys.argv[1]](Path(sys.argv[2]))
