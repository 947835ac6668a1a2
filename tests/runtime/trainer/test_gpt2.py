"""The example, as a user runs it."""

import functools
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from driver import MPIRUN, RANKWISE, run_with_tools
from safetensors.torch import load_file

ROOT = Path(__file__).parents[3]
GPT2 = ROOT / "build/examples/gpt2"
SMALL = ["--tiny", "--context", 16, "--microbatches", 4, "--microbatch-size", 2]
LAUNCHERS = {"shm": [RANKWISE, "run"], "mpi": [*MPIRUN, "-x", "RANKWISE_ENGINE=mpi"]}
SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero-bubble"]
LAYOUTS = [
    *((ranks, f"--{kind} {ranks}") for kind in ("dp", "fsdp", "tp") for ranks in (2, 4)),
    (2, "--tp 2 --sp"),
    (4, "--tp 4 --sp"),
    (4, "--dp 2 --fsdp 2"),
    (4, "--dp 2 --tp 2"),
    (4, "--fsdp 2 --tp 2 --sp"),
    *((ranks, f"--pp {ranks} --schedule {schedule}") for ranks in (2, 4) for schedule in SCHEDULES),
    (8, "--pp 2 --dp 2 --tp 2 --schedule interleaved"),
    (8, "--pp 2 --fsdp 2 --tp 2 --sp --schedule zero-bubble"),
]


def train(ranks, *flags, engine="shm"):
    """The lines with the losses, and the bytes of the exported weights."""
    with tempfile.TemporaryDirectory() as folder:
        done = run_with_tools(*LAUNCHERS[engine], "-n", ranks, GPT2, *flags, "--export", f"{folder}/weights")
        assert done.returncode == 0, done.stdout + done.stderr
        return re.findall(r"step \d+ .*", done.stdout), Path(folder, "weights").read_bytes()


@functools.cache
def on_one_rank(*flags):
    return train(1, *flags)


def every_layout():
    """`make test` has each kind of parallelism on two ranks and every mixture, and one mixture on MPI in bfloat16."""
    for engine in LAUNCHERS:
        for dtype in "float32", "bfloat16":
            for ranks, layout in LAYOUTS:
                quick = (engine, dtype) == ("shm", "float32") and " 4" not in layout
                quick |= (engine, dtype, layout) == ("mpi", "bfloat16", "--fsdp 2 --tp 2 --sp")
                yield pytest.param(ranks, layout, dtype, engine, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize(("ranks", "layout", "dtype", "engine"), list(every_layout()))
def test_twenty_steps_have_the_bits_of_one_rank(ranks, layout, dtype, engine):
    losses, weights = train(ranks, *SMALL, "--dtype", dtype, *layout.split(), engine=engine)
    assert (losses, weights) == on_one_rank(*SMALL, "--dtype", dtype)
    assert len(losses) == 20 and float(losses[-1].split()[3]) < float(losses[0].split()[3]) - 1


def test_dropout_and_the_dtype_do_change_the_bits():
    variants = [["--dtype", "float32"], ["--dtype", "bfloat16"], ["--dropout", 0]]
    assert len({on_one_rank(*SMALL, *flags)[1] for flags in variants}) == 3


@pytest.mark.parametrize(("ranks", "layout"), [(3, "--dp 3"), (3, "--fsdp 3"), (4, "--fsdp 4")])
def test_twelve_microbatches_have_the_bits_of_one_rank(ranks, layout):
    flags = [*SMALL, "--steps", 3, "--microbatches", 12]
    assert train(ranks, *flags, *layout.split()) == on_one_rank(*flags)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_a_run_resumes_at_other_layouts_with_the_same_bits(dtype):
    flags = [*SMALL, "--dtype", dtype]
    first, _ = train(4, *flags, "--fsdp", 2, "--tp", 2, "--steps", 7, "--save", "saved")
    second, _ = train(4, *flags, "--tp", 4, "--sp", "--steps", 10, "--resume", "saved", "--save", "saved")
    third, _ = train(4, *flags, "--pp", 2, "--fsdp", 2, "--steps", 13, "--resume", "saved", "--save", "saved")
    fourth, weights = train(3, *flags, "--pp", 3, "--resume", "saved")
    assert (first + second + third + fourth, weights) == on_one_rank(*flags)
    train(1, *flags, "--steps", 13, "--save", "alone")
    assert Path("saved").read_bytes() == Path("alone").read_bytes()

    saved = load_file("saved")
    assert saved["trainer/steps"].item() == saved["AdamW/step/wte.weight"].item() == 13
    assert saved["AdamW/exp_avg/h.0.attn.c_attn.weight"].shape == saved["h.0.attn.c_attn.weight"].shape == (192, 64)


def test_a_kill_during_a_save_leaves_the_last_checkpoint_whole():
    folder = Path("checkpoints").absolute()
    folder.mkdir()
    command = list(map(str, [GPT2, *SMALL, "--steps", 10**6, "--save", folder / "saved"]))

    def is_writing():
        try:
            return any(str(folder) + "/" in os.readlink(link) for link in Path(f"/proc/{trainer.pid}/fd").iterdir())
        except FileNotFoundError:
            return False

    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as trainer:
        try:
            while True:
                assert trainer.poll() is None
                if (folder / "saved").exists() and is_writing():
                    trainer.send_signal(signal.SIGSTOP)
                    os.waitpid(trainer.pid, os.WUNTRACED)
                    if is_writing():
                        break
                    trainer.send_signal(signal.SIGCONT)
                time.sleep(0.001)
        finally:
            trainer.kill()
    steps = load_file(folder / "saved")["trainer/steps"].item() + 1
    assert train(1, *SMALL, "--steps", steps, "--resume", folder / "saved")[1] == train(1, *SMALL, "--steps", steps)[1]


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (
            "--dp 2 --tp 3",
            "need 6 ranks, and there are 2 (mesh: pp=1 x dp=2 x fsdp=1 x tp=3; microbatches=12, blocks=4)",
        ),
        ("--tp 2 --blocks 8", "has 4 heads, which is no multiple of blocks (mesh: pp=1 x dp=1 x fsdp=1 x tp=2"),
        ("--text absent.txt", "cannot read absent.txt"),
        ("--context 500", "--context is 500, and the model has 128 positions"),
    ],
)
def test_what_cannot_work_is_refused(flags, says):
    done = run_with_tools(RANKWISE, "run", "-n", 2, GPT2, "--tiny", *flags.split())
    assert done.returncode == 1 and says in done.stdout + done.stderr


def assert_has_the_logits_of_transformers(model, text, *flags):
    from transformers import AutoTokenizer, GPT2LMHeadModel

    Path("text").write_text(text)
    tokens = AutoTokenizer.from_pretrained(model)(text, return_tensors="pt").input_ids[:, :-1]
    train(2, "--model", model, "--text", "text", "--context", tokens.size(1), "--steps", 0, "--logits", "out", *flags)
    with torch.no_grad():
        expected = GPT2LMHeadModel.from_pretrained(model).eval()(tokens).logits
    actual = torch.from_numpy(np.fromfile("out", np.float32)).view_as(expected)
    # A small logit is the difference of large terms, and has their rounding.
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * expected.abs().max().item())


TEXT = "It's   4 o'clock,\u00a0and the café isn't open.\n\n\tThey'll wait — 日本語 🙂  \n"


def test_a_model_in_hugging_face_files_has_the_logits_of_transformers():
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train([str(ROOT / "LICENSE")], vocab_size=701, special_tokens=["<|endoftext|>"], show_progress=False)
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=701, n_embd=32, n_head=4, n_layer=2, initializer_range=0.2)
    GPT2LMHeadModel(config).save_pretrained("model")
    tokenizer.save_model("model")
    assert_has_the_logits_of_transformers("model", "The Licensor grants a license. " + TEXT, "--tp", 2)
    assert_has_the_logits_of_transformers("model", TEXT, "--pp", 2)


@pytest.mark.download
def test_distilgpt2_has_the_logits_of_transformers():
    assert_has_the_logits_of_transformers(
        "distilbert/distilgpt2", (ROOT / "LICENSE").read_text()[:900] + TEXT, "--tp", 2
    )


@pytest.mark.download
def test_distilgpt2_learns_with_the_same_bits_at_two_layouts():
    flags = ["--steps", 3, "--microbatches", 2]
    losses, weights = train(2, *flags, "--fsdp", 2)
    assert (losses, weights) == train(2, *flags, "--tp", 2, "--sp")
    assert float(losses[0].split()[3]) < 5
