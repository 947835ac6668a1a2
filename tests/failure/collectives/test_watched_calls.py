"""The watcher on real Gloo ranks. The scenarios share one launch, and `triage` judges the logs of each."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from driver import rankwise
from old_torch import IS_OLD

HERE = Path(__file__).parent
# The cause, the culprits, and what the report must say.
FAULTS = {
    "scatter_columns": ("transport", [0, 1, 2], r"scatter #1.*faulty_calls.py:\d+ in scatter_columns.*not contiguous"),
    "broadcast_column": ("transport", [1], "broadcast #1"),
    "all_reduce_column": ("transport", [0, 1, 2], "not the SUM"),
    "other_reduction": ("collective", [1], "MAX.*SUM"),
    "other_root": ("collective", [1], "root 1.*root 0"),
    "other_shape_in_subgroup": ("collective", [1, 2], r"\[4, 2\].*\[2, 4\].*group of ranks 1 and 2"),
    "other_dtype_received": ("collective", [0, 1], r"recv\(int32.*send\(float32"),
    "sent_buffer_overwritten": ("race", [1], "send #1.*written.*aten::fill_.*in <lambda>"),
    "sent_buffer_overwritten_by_numpy": ("race", [1], "send #1.*written"),
    "gathered_input_overwritten": ("race", [1], "all_gather #1.*written.*aten::zero_"),
    "result_read": ("race", [1], "read before.*aten::item"),
    "result_listed": ("race", [1], "read before.*tolist"),
    "result_written_in_a_list": ("race", [1], "written.*_foreach_mul_"),
    "result_read_before_its_future": ("race", [1], "read before"),
    "result_sent_on": ("race", [1], "all_reduce #1.*read before.*by send"),
    "never_waited_for": ("race", [1], "read before"),
    "batch_read": ("race", [1], "recv #1.*read before"),
}
GATHERS = ("gather", "all_gather", "all_gather_flat")
CORRUPTED = ("reduce", *GATHERS, "reduce_scatter", "all_to_all", "all_reduce_coalesced", "recv")
SCENARIOS = [
    "correct_calls.every_call",
    "faulty_calls.nan_sent",
    *(f"faulty_calls.{name}" for name in FAULTS),
    *(f"corrupted_calls.{name}" for name in CORRUPTED),
]
if IS_OLD:  # These need a Backend that is written in Python.
    SCENARIOS = [name for name in SCENARIOS if not name.startswith(("corrupted_calls", "faulty_calls.batch_read"))]


def is_as_expected(outcome, cause, ranks, says):
    first = outcome.report["first"] or {}
    text = " ".join(outcome.text.split())
    return (first.get("cause"), first.get("ranks")) == (cause, ranks) and re.search(says, text)


def test_each_fault_is_named_and_correct_calls_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(HERE.parents[1]))
    # Each scenario's logs go beside the records of three ranks that ended well.
    assert rankwise("run", "-n", 3, "--out", tmp_path / "ended", "true").status == 0
    names = [scenario.partition(".")[2] for scenario in SCENARIOS]
    for name in names:
        shutil.copytree(tmp_path / "ended", tmp_path / name)
    subprocess.run([sys.executable, HERE / "fork_ranks.py", tmp_path, *SCENARIOS], check=True, timeout=300)
    outcomes = {name: rankwise("triage", tmp_path / name) for name in names}

    correct, nan = outcomes.pop("every_call"), outcomes.pop("nan_sent")
    assert correct.verdict == "ok" and "NaN" not in correct.text, correct.text
    assert correct.report["compared"] > 100 and correct.report["not_compared"] == 0
    assert nan.verdict == "ok" and re.search(r"NaN was put into all_reduce #1 .* by rank 1\b", nan.text), nan.text
    wrong = [
        f"{name}:\n{outcome.text}"
        for name, outcome in outcomes.items()
        if not is_as_expected(outcome, *FAULTS.get(name, ("transport", [1], "corrupting")))
    ]
    assert not wrong, "\n".join(wrong)


IN_TURN = """
import multiprocessing, os, torch, torch.distributed as dist
from rankwise._failure import collectives

def run(rank, size, folder):
    if folder:
        collectives.install(folder, data=True)
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    for _ in range(2):
        dist.all_reduce(torch.ones(size))
    dist.destroy_process_group()

for size, folder in ((3, None), (5, None), (7, "missing")):
    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(rank, size, folder)) for rank in range(2)]
    [rank.start() for rank in ranks], [rank.join() for rank in ranks]
    assert not any(rank.exitcode for rank in ranks)
    if os.path.exists("store"):
        os.remove("store")
"""


def test_groups_that_are_forked_in_turn_are_kept_apart_and_a_log_that_cannot_be_written_is_reported_once():
    Path("in_turn.py").write_text(IN_TURN)
    done = rankwise("run", "-n", 1, "--watch", "--out", "kept", "in_turn.py")
    assert done.verdict == "ok" and len(re.findall("are not watched: .*missing", done.text)) == 2, done.text
    # Read all at once, the calls of the two groups would be compared if they were taken for one job.
    kept = rankwise("triage", "kept")
    assert (kept.verdict, kept.report["compared"]) == ("ok", 4), kept.text
