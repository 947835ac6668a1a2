"""A program that evaluates its model, or an average of it, after each short epoch, and then saves both."""

import pytest
from driver import rankwise, write_script

pytestmark = pytest.mark.slow

# Nothing here is under no_grad(), so only what is called, and on which data, tells an evaluation from training.
PROGRAM = """
import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
rows, held_out = torch.randn(16, 4), torch.randn(8, 4)
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
average = copy.deepcopy(model.module).requires_grad_("frozen" not in sys.argv)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
done = 0
if os.path.exists("last.pt"):
    weights, averaged, done = torch.load("last.pt")
    model.load_state_dict(weights)
    if "unrestored" not in sys.argv:
        average.load_state_dict(averaged)
for epoch in range(done, 4):
    torch.manual_seed(epoch * world + rank)
    model.train("stays_in_eval" not in sys.argv or epoch == 0)
    for batch in DataLoader(rows, 4, sampler=DistributedSampler(rows, shuffle=False)):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        for slow, fast in zip(average.parameters(), model.parameters()) if rank == 0 or "stale" not in sys.argv else ():
            slow.data.lerp_(fast.data, 0.1)
    if "model" in sys.argv:
        for batch in DataLoader(held_out, 4):
            model.eval().module(batch)
    else:
        average(held_out)
    if rank == 0:
        torch.save((model.state_dict(), average.state_dict(), epoch + 1), "last.pt")
    dist.barrier()
"""


@pytest.mark.parametrize("evaluated", ["frozen", "average", "model", "model stays_in_eval"])
def test_an_evaluation_before_the_checkpoint_is_no_part_of_the_resumed_steps(evaluated):
    outcome = rankwise("check", "-n", 2, "--resume", write_script(PROGRAM), *evaluated.split())
    assert outcome.verdict == "identical", outcome.text


def test_an_evaluated_average_must_still_be_restored():
    outcome = rankwise("check", "-n", 2, "--resume", write_script(PROGRAM), "frozen", "unrestored")
    assert (outcome.first["phase"], outcome.first["cause"]) == ("state", "stale"), outcome.text


def test_an_average_that_is_first_called_after_a_short_epoch_is_no_other_start():
    outcome = rankwise("check", "-n", 2, write_script(PROGRAM), "frozen")
    assert (outcome.verdict, outcome.report["warnings"]) == ("rounding", []), outcome.text


def test_a_stale_average_that_is_called_is_told_from_the_trained_model():
    outcome = rankwise("check", "-n", 2, write_script(PROGRAM), "frozen", "stale")
    details = {each["label"]: each["text"] for each in outcome.first["details"]}
    assert outcome.first["ranks"] == [1] and details["model"].startswith("Linear made at "), outcome.text
