"""`rankwise diff` on what NumPy and safetensors write, which it reads without Python."""

import json
import resource
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from driver import RANKWISE, rankwise
from safetensors.numpy import save_file

CUBE = np.random.default_rng(0).normal(size=(5, 6, 7)).astype("f4")
DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]


def diff(expected, actual, *options):
    for name, arrays in (("a.npz", expected), ("b.npz", actual)):
        np.savez(name, **(arrays if isinstance(arrays, dict) else {"w": arrays}))
    return rankwise("diff", *options, "a.npz", "b.npz")


def causes(outcome):
    return {finding["name"]: finding["cause"] for finding in outcome.report["findings"]}


def assert_refused(name, phrase):
    np.save("good.npy", CUBE)
    outcome = rankwise("diff", "good.npy", name)
    assert (outcome.status, outcome.report) == (2, {}) and name in outcome.text and phrase in outcome.text, outcome.text


def npy_header(shape, descr="<f4"):
    text = f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape}, }}".encode()
    return b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text


@pytest.mark.parametrize("zip64_from", [zipfile.ZIP64_LIMIT, 10])
def test_every_dtype_reads_alike_in_any_order_of_axes_and_bytes(zip64_from, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", zip64_from)
    arrays = {code: (abs(CUBE) * 9 * (1 + 2j if "c" in code else 1)).astype(code) for code in DTYPES}
    arrays |= {"scalar": np.array(3.5), "empty": np.zeros((2, 0, 3))}
    np.savez("a.npz", **arrays)
    np.savez_compressed("b.npz", **{k: v.astype(v.dtype.newbyteorder(">"), order="F") for k, v in arrays.items()})
    outcome = rankwise("diff", "a.npz", "b.npz")
    assert (outcome.verdict, outcome.report["compared"]) == ("identical", len(arrays)), outcome.text


@pytest.mark.parametrize("version", [1, 2, 3])
def test_one_wrong_element_of_a_large_fortran_array_is_located(version):
    array = np.arange(700 * 900, dtype="f4").reshape(700, 900)
    save_file({"weight": array}, "a.safetensors")
    array[698, 3] = -1
    with open("b.npy", "wb") as file:
        np.lib.format.write_array(file, np.asfortranarray(array), (version, 0))
    outcome = rankwise("diff", "--html", "page.html", "a.safetensors", "b.npy")
    assert (outcome.status, outcome.first["name"]) == (1, "weight"), outcome.text
    assert "1 of 630000" in outcome.text and "[698, 3]" in outcome.text and "weight" in Path("page.html").read_text()


def test_an_array_without_a_name_is_called_the_tensor():
    np.save("a.npy", np.ones(3))
    np.save("b.npy", np.zeros(3))
    outcome = rankwise("diff", "a.npy", "b.npy")
    assert outcome.text.startswith("MISMATCH  first wrong: the tensor [3]\n"), outcome.text


def test_each_tolerance_keeps_the_default_of_the_other():
    ones = np.ones(4, "f4")
    assert diff(ones, ones + 5e-6, "--rtol", 0).verdict == "close"
    assert diff(ones * 1000, ones * 1000.001, "--atol", 0).verdict == "close"
    assert diff(ones, ones + 5e-6, "--atol", 0).verdict == "mismatch"
    assert diff(ones, ones * 1.01, "--rtol", 0.02).verdict == "close"


@pytest.mark.parametrize("options", [["--rtol=-1"], ["--atol=nan"], ["--exact", "--rtol=1"], ["--noise", "."]])
def test_options_that_make_no_sense_for_files_are_refused(options):
    outcome = diff(CUBE, CUBE, *options)
    assert outcome.status == 2 and options[0].split("=")[0] in outcome.text


def test_equal_values_with_other_bits_are_close_but_not_exact():
    expected = {"zero": np.array([0.0]), "nan": np.array([np.nan]), "same": np.full(300, np.nan, "f2")}
    actual = expected | {"zero": -expected["zero"], "nan": -expected["nan"]}
    outcome = diff(expected, actual)
    assert outcome.verdict == "close" and "count as equal: nan, same\n" in outcome.text
    assert causes(diff(expected, actual, "--exact")) == {"zero": "bits", "nan": "bits"}
    assert causes(diff(np.array([1, np.nan]), np.array([np.nan, 1]))) == {"w": "non_finite"}


def test_other_dtypes_take_the_coarser_tolerance_and_integers_stay_exact():
    outcome = diff(CUBE, CUBE.astype("f2"))
    assert outcome.verdict == "close" and "float32 against float16" in outcome.text
    assert diff(CUBE, (CUBE * 1.01).astype("f2")).verdict == "mismatch"
    assert causes(diff(CUBE, CUBE.astype("f8"), "--exact")) == {"w": "dtype"}
    big = np.array([2**62], "i8")
    assert diff(big, big.astype("u8")).verdict == "close"
    assert diff(big, big.astype("u8") + 1).verdict == "mismatch"
    assert diff(-big, (-big).astype("u8")).verdict == "mismatch"


def test_missing_keys_and_shapes_are_findings_and_many_fit_one_screen():
    expected = {f"layers.{i}.w": CUBE for i in range(300)} | {"gone": CUBE, "flipped": CUBE}
    actual = {f"module.layers.{i}.w": 2 * CUBE for i in range(300)} | {"new": CUBE, "flipped": CUBE.T}
    outcome = diff(expected, actual)
    scaled = {f"layers.{i}.w": "scale" for i in range(300)}
    assert causes(outcome) == scaled | {"gone": "missing", "new": "missing", "flipped": "shape"}
    assert outcome.text.count("\n") <= 24 and all(word in outcome.text for word in ("gone", "new", "module."))


def test_comparing_nothing_is_no_pass():
    assert diff({}, {}).verdict == "inconclusive"


def write_shards(count):
    Path("model").mkdir()
    files = {f"w{i}": f"model-{i}-of-{count}.safetensors" for i in range(count)}
    for i, (name, file) in enumerate(files.items()):
        save_file({name: CUBE + i}, f"model/{file}")
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize("path", ["model", "model/model.safetensors.index.json"])
def test_more_shards_than_descriptors_compare_with_one_file(path):
    write_shards(50)
    Path("whole").mkdir()
    save_file({f"w{i}": CUBE + i for i in range(50)}, "whole/model.safetensors")
    outcome = rankwise("diff", "whole", path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20)))
    assert (outcome.verdict, outcome.report["compared"]) == ("identical", 50), outcome.text


@pytest.mark.parametrize(
    ("shards", "phrase"),
    [
        ({"w": "../good.npy"}, "not inside its folder"),
        ({"w": "absent.safetensors"}, "No such file"),
        ({"w1": "model-0-of-2.safetensors"}, 'lacks "w1"'),
    ],
)
def test_a_wrong_index_is_refused(shards, phrase):
    write_shards(2)
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_refused("model", phrase)


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("b.npy", npy_header((9,)) + bytes(8), "truncated"),
        ("b.npy", npy_header((1,)) + bytes(8), "need 4 bytes"),
        ("b.npy", npy_header((2**40, 2**40)), "overflows"),
        ("b.npy", npy_header((-1,)), "negative"),
        ("b.npy", npy_header((1,), "|O"), "pickled"),
        ("b.npy", npy_header("(" * 5000), "dimension"),
        ("b.safetensors", npy_header((0,)), "mislabelled"),
        ("b.safetensors", b"\xff" * 8 + b"{}", "the format allows"),
        ("b.npz", b"PK\3\4" + bytes(99), "truncated"),
        ("b.pt", b"", "empty"),
        ("b.json", b'{"a":' * 5000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_refused_by_name(name, content, phrase):
    Path(name).write_bytes(content)
    assert_refused(name, phrase)


@pytest.mark.parametrize(("field", "phrase"), [(24, "cannot hold"), (16, "CRC")])
def test_a_zip_directory_with_a_false_size_or_checksum_is_refused(field, phrase):
    with zipfile.ZipFile("b.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("w.npy", npy_header(CUBE.shape) + CUBE.tobytes())
    content = bytearray(Path("b.npz").read_bytes())
    at = content.rindex(b"PK\1\2") + field
    content[at : at + 4] = (2**31).to_bytes(4, "little")
    Path("b.npz").write_bytes(content)
    assert_refused("b.npz", phrase)


def test_a_recorded_run_is_not_compared_with_a_file_or_by_tolerance():
    Path("run").mkdir()
    Path("run/manifest.json").write_text("{}")
    np.save("a.npy", CUBE)
    assert "a.npy is not a recorded run, and the other is" in rankwise("diff", "run", "a.npy").text
    assert "--rtol and --atol are for tensor files" in rankwise("diff", "--rtol", 1, "run", "run").text


def test_memory_does_not_grow_with_the_files():
    # A child's peak starts at its parent's size, so the parent must be smaller than pytest.
    measure = "import os, sys; print(os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)[2].ru_maxrss)"

    def peak_kilobytes(rows):
        for name in ("a.npy", "b.npy"):
            array = np.lib.format.open_memmap(name, "w+", "f4", (rows, 8192))
        array[-1, -1] = 1
        command = [sys.executable, "-S", "-c", measure, RANKWISE, "diff", "a.npy", "b.npy"]
        lines = subprocess.check_output(command, text=True).splitlines()
        assert lines[0].startswith("MISMATCH")
        return int(lines[-1])

    assert peak_kilobytes(8192) - peak_kilobytes(1) < 16 * 1024
