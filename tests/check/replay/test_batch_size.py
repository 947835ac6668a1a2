"""Programs that use their option for the batch size outside the loader too."""

import pytest
from driver import rankwise, write_script

pytestmark = pytest.mark.slow

PROGRAM = """
import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("use")
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--bug", action="store_true")
parser.add_argument("--evaluate", action="store_true")
parser.add_argument("--fixed", action="store_true")
args = parser.parse_args()
if args.fixed:
    args.batch_size = 4
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, own):
        dist.all_gather(parts := [torch.empty_like(own) for _ in range(world)], own)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        if not args.bug:
            dist.all_reduce(gradient)
        return gradient.chunk(world)[rank]


def contrastive(batch):
    features = Gather.apply(model(batch))
    yield nn.functional.cross_entropy(features @ features.T, torch.arange(args.batch_size * world))


def divisor(batch):
    yield model(batch).square().sum() / (args.batch_size * (world if args.bug else 1))


def microbatches(batch):
    for part in batch.split(args.batch_size):
        yield model(part + torch.randn_like(part)).square().mean()


torch.manual_seed(0)
rows, held_out = torch.randn(32, 8), torch.randn(16, 8)
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
torch.manual_seed(1 + rank)
for batch in DataLoader(rows, args.batch_size, sampler=DistributedSampler(rows)):
    optimizer.zero_grad()
    for loss in globals()[args.use](batch):
        loss.backward()
    optimizer.step()
    if args.evaluate:
        with torch.no_grad():
            print(sum(model(part).sum() for part in DataLoader(held_out, args.batch_size)).item())
"""


def check(*arguments):
    outcome = rankwise("check", "-n", 2, write_script(PROGRAM), *arguments)
    return outcome, " ".join(outcome.text.split())


@pytest.mark.parametrize("arguments", ["contrastive --batch-size 4", "divisor", "microbatches"])
def test_the_reference_is_given_the_joined_batch_size(arguments):
    outcome, text = check(*arguments.split())
    assert (outcome.verdict, outcome.report["warnings"]) == ("rounding", []), text
    assert "option for the batch size was 8" in text


@pytest.mark.parametrize("use", ["contrastive", "divisor"])
def test_a_wrong_factor_shows_against_that_reference(use):
    outcome, text = check(use, "--batch-size=4", "--bug")
    assert outcome.first["cause"] == "scale" and "0.500 times" in text, text
    assert "the gather's backward pass must sum" in text


@pytest.mark.parametrize(
    ("use", "advice"),
    [("contrastive", "take the batch size from the batch"), ("microbatches", "whole batch in one pass")],
)
def test_if_the_option_has_no_effect_the_report_names_the_obstacle(use, advice):
    outcome, text = check(use, "--fixed")
    assert outcome.verdict == "consistent" and advice in text and "option for the batch size" not in text, text


def test_an_evaluation_that_the_larger_size_would_cut_short_raises_no_alarm():
    outcome, text = check("contrastive", "--batch-size", 4, "--evaluate")
    assert (outcome.verdict, outcome.report["warnings"]) == ("consistent", []), text
