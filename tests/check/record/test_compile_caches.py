"""The runs of a check share one cache of each kind, which begins as the user's and never changes that."""

import json
from pathlib import Path

import pytest
from driver import rankwise

PROGRAM = """
import os, sys, json, pathlib, torch
import torch._inductor.codecache
from torch.utils.cpp_extension import _get_build_directory

for folder in map(pathlib.Path, [torch._inductor.codecache.cache_dir(), _get_build_directory("mine", False)]):
    print("CACHE", json.dumps([(folder / "old").read_text(), (folder / "new").exists()]))
    (folder / "new").touch()
    with (folder / "rewritten").open("w") as file:
        file.write("changed")
torch.nn.Linear(2, 2)(torch.ones(2))
"""


@pytest.mark.parametrize("no_overlay", ["0", "1"])
def test_a_later_run_finds_what_the_user_and_the_first_run_have_built(no_overlay, monkeypatch):
    caches = [Path("kernels").absolute(), Path("extensions/mine").absolute()]
    for cache in caches:
        cache.mkdir(parents=True)
        (cache / "old").write_text("built")
        (cache / "rewritten").write_text("built")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(caches[0]))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(caches[1].parent))
    monkeypatch.setenv("RANKWISE_NO_SANDBOX", no_overlay)
    Path("program.py").write_text(PROGRAM)

    outcome = rankwise("check", "-n", 1, "--out", "out", "program.py")

    assert outcome.status == 0, outcome.text
    lines = "".join(log.read_text() for log in Path("out/actual/logs").iterdir()).splitlines()
    assert [json.loads(line.partition("CACHE")[2]) for line in lines if "CACHE" in line] == [["built", True]] * 2
    for cache in caches:
        assert {file.name: file.read_text() for file in cache.iterdir()} == {"old": "built", "rewritten": "built"}
