"""Properties of a whole check that one short program each can show."""

import os
from pathlib import Path

import pytest
import torch
from driver import rankwise, write_script

pytestmark = pytest.mark.slow

START = """
import sys

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
"""
UNREDUCED_TEMPERATURE = """
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
temperature = torch.ones(4, requires_grad=True)
optimizer = torch.optim.SGD([*model.parameters(), temperature], 0.1)
for batch in torch.randn(4, 8, 4):
    optimizer.zero_grad()
    (model(batch.chunk(world)[rank]) / temperature).square().mean().backward()
    optimizer.step()
"""
DRAWN_BUFFERS = """
batches = torch.arange(128.0).view(4, 8, 4).sin()
torch.manual_seed(world)
net = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 6)), nn.utils.parametrizations.spectral_norm(nn.Linear(6, 4)))
net.register_buffer("table", torch.arange(4.0) + world * ("wrong_table" in sys.argv))
net.register_forward_pre_hook(lambda module, args: args[0] + module.table)
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in batches:
    optimizer.zero_grad()
    model(batch.chunk(world)[rank]).square().mean().backward()
    optimizer.step()
"""
COMPILED_WRITE_OF_BUFFER = """
class Counted(nn.Linear):
    def forward(self, x):
        self.calls = self.calls + 1
        return super().forward(x) / self.calls


net = Counted(4, 4)
net.register_buffer("calls", torch.zeros(()))
model = torch.compile(net, backend="eager", fullgraph=True)
for batch in torch.randn(4, 8, 4):
    model(batch).sum().backward()
"""
SAMPLER_ONLY_ON_RANKS = """
import random
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Crops(Dataset):
    clips = torch.randn(31, 64)  # The sampler repeats one of them.

    def __len__(self):
        return len(self.clips)

    def __getitem__(self, index):
        return self.clips[index].narrow(0, random.randrange(60), 4)


random.seed(0)
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in DataLoader(Crops(), 4 // world, sampler=DistributedSampler(Crops()) if world > 1 else None):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
"""
EQUAL_ACTIONS = """
import numpy as np


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.parallel.DistributedDataParallel(nn.Linear(4, 2))

    def forward(self, observations, actions):
        return actions, actions.round(), (self.actor(observations).log_softmax(1) * actions).sum(1)


agent, environment = Agent(), np.random.default_rng(rank)
optimizer = torch.optim.SGD(agent.parameters(), 0.1)
for actions in torch.rand(4, 8, 2):
    optimizer.zero_grad()
    agent(torch.from_numpy(environment.random((8, 4), np.float32)), actions)[2].mean().backward()
    optimizer.step()
"""
# `late` gets its first gradient in step 19. Vectors are stored whole, so the width sets the size of a step's trace.
LATE_WEIGHT = """
class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.wide, self.late = nn.Parameter(torch.randn(width)), nn.Parameter(torch.ones(4))

    def forward(self, x, step):
        return x * self.wide.square().mean() + x * self.late * (step >= 19)


model = nn.parallel.DistributedDataParallel(Model(int(sys.argv[1])))
optimizer = torch.optim.SGD(model.parameters(), 100)
for step in range(60):
    optimizer.zero_grad()
    (model(torch.randn(8, 4).chunk(world)[rank], step).sin().mean() / 100).backward()
    optimizer.step()
"""
# The parts have a wrapper each, and the module around them has none.
WRAPPED_PARTS = """
import numpy as np


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = (nn.parallel.DistributedDataParallel(nn.Linear(4, 1)) for _ in range(2))
        self.plain_actor = self.actor.module  # Lightning Fabric keeps both.

    def forward(self, observations):
        return self.actor(observations) * self.critic(observations)


agent = Agent()
optimizer = torch.optim.SGD(agent.parameters(), 0.1)
np.random.seed(0)
sources = {
    "torch": lambda step: torch.randn(8, 4),
    "numpy": lambda step: torch.from_numpy(np.random.rand(8, 4)).float(),
    "fixed": lambda step: torch.arange(32.0).view(8, 4).add(step).sin(),
}
for step in range(4):
    optimizer.zero_grad()
    agent(sources[sys.argv[1]](step)).square().mean().backward()
    optimizer.step()
"""
# The loss stays bounded, and each update moves the argument of the sine by many times its own rounding error.
CHAOTIC = """
model = nn.parallel.DistributedDataParallel(nn.Linear(16, 16))
optimizer = torch.optim.SGD(model.parameters(), 1.0)
for step, batch in enumerate(torch.randn(6, 8, 16)):
    optimizer.zero_grad()
    factor = world if step == 4 and "late_fault" in sys.argv else 1
    ((model(batch.chunk(world)[rank]) * 100).sin().mean() * factor).backward()
    optimizer.step()
"""
ROLLOUTS = """
actor = nn.parallel.DistributedDataParallel(nn.Linear(4, 2))
optimizer = torch.optim.SGD(actor.parameters(), 0.1)
state = torch.arange(16.0).view(4, 4).add(rank).sin()
torch.manual_seed(rank)
for _ in range(4):
    with torch.no_grad():
        logits = actor(state)
        actions = torch.distributions.Categorical(logits=logits).sample() if "sample" in sys.argv else logits.argmax(1)
    optimizer.zero_grad()
    nn.functional.cross_entropy(actor(state), actions).backward()
    optimizer.step()
    state = (state + actions[:, None]).cos()
"""
FORKED = """
import sys

import torch
import torch.distributed as dist


def train(rank, world):
    dist.init_process_group("gloo", store=dist.FileStore("store", world), rank=rank, world_size=world)
    model = torch.nn.Linear(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in torch.randn(4, 8, 8):
        optimizer.zero_grad()
        model(batch.chunk(world)[rank]).square().mean().backward()
        for weight in model.parameters():
            dist.all_reduce(weight.grad.div_(world))
        optimizer.step()


torch.manual_seed(0)
torch.multiprocessing.start_processes(train, (int(sys.argv[1]),), int(sys.argv[1]), start_method="fork")
"""
UNDIVIDED_LOG = """
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in torch.randn(4, 8, 8):
    optimizer.zero_grad()
    loss = model(batch.chunk(world)[rank]).square().mean()
    loss.backward()
    optimizer.step()
    dist.all_reduce(total := loss.detach().clone())
    print(f"loss {total.item():.5f}")
"""
UNCLEARED_FLOAT16 = """
model = nn.Linear(256, 256, bias=False, dtype=torch.float16)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
for batch in torch.rand(4, 8, 256, dtype=torch.float16):
    model(batch).float().sum().backward()
    optimizer.step()
"""
EQUAL_GRADIENTS_OF_SHARDS = """
whole = torch.randn(8, 8)
model = nn.Linear(8, 8 // world, bias=False)
model.weight.data.copy_(whole.chunk(world)[rank])
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in torch.randn(4, 8, 8):
    optimizer.zero_grad()
    model(batch).sum().backward()
    optimizer.step()
"""
# Gloo scatters the memory of a strided tensor, not its values. Both starts have the same wrong result.
RESUMES_WITH_WRONG_SCATTER = """
import os

model = nn.parallel.DistributedDataParallel(nn.Linear(8, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
batches, done = torch.randn(6, 4, 8 * world), 0
if os.path.exists("last.pt"):
    weights, done = torch.load("last.pt")
    model.load_state_dict(weights)
for step in range(done, 6):
    parts = [part if sys.argv[1] == "strided" else part.contiguous() for part in batches[step].chunk(world, 1)]
    dist.scatter(batch := torch.empty(4, 8), parts if rank == 0 else None)
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    if step == 1 and rank == 0:
        torch.save((model.state_dict(), step + 1), "last.pt")
"""
MAGNIFIES_ROUNDING = """
model = nn.parallel.DistributedDataParallel(nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), 1e-12)
for batch in torch.randn(4, 8, 64):
    optimizer.zero_grad()
    (model(batch.chunk(world)[rank]) * float(sys.argv[1])).sin().mean().backward()
    optimizer.step()
"""
# The assertion asks for more than rounding allows, and the weights' noise makes it fail.
ASSERTS_EQUAL_BITS = """
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in torch.randn(4, 8, 8):
    optimizer.zero_grad()
    output = model(part := batch.chunk(world)[rank])
    assert torch.equal(output, nn.functional.linear(part, model.module.weight, model.module.bias))
    output.square().mean().backward()
    optimizer.step()
"""


def warnings_of(outcome):
    return [warning["cause"] for warning in outcome.report["warnings"]]


@pytest.mark.parametrize(("width", "is_reached"), [(100, True), (1 << 20, False)])
def test_steps_are_added_for_a_late_weight_only_while_the_trace_stays_small(width, is_reached):
    outcome = rankwise("check", "-n", 2, write_script(START, LATE_WEIGHT), width)
    assert outcome.status == 0, outcome.text
    assert ("20 optimizer steps" in outcome.text) == is_reached, outcome.text
    assert any("late" in entry["name"] for entry in outcome.report["unchecked"]) != is_reached, outcome.text


def test_forked_ranks_go_on_with_the_seed_of_their_parent():
    outcome = rankwise("check", "--reference", "train.py 1", write_script(FORKED, name="train.py"), 2)
    assert (outcome.verdict, outcome.report["neutralised"]) == ("rounding", []), outcome.text


def test_an_installed_program_whose_name_begins_with_torch_is_no_part_of_pytorch():
    packages = Path("site-packages").absolute()
    (packages / "torchlike").mkdir(parents=True)
    (packages / "torch").symlink_to(Path(torch.__file__).parent)
    write_script(START, UNDIVIDED_LOG, name=packages / "torchlike" / "train.py")
    outcome = rankwise("check", "-n", 2, "-m", "torchlike.train", env=os.environ | {"PYTHONPATH": str(packages)})
    assert warnings_of(outcome) == ["reported"], outcome.text


def test_an_uncleared_gradient_is_seen_although_its_sum_overflows_float16():
    outcome = rankwise("check", "-n", 1, write_script(START, UNCLEARED_FLOAT16))
    assert warnings_of(outcome) == ["uncleared"], outcome.text


def test_shards_with_equal_gradients_may_start_from_different_values():
    outcome = rankwise("check", "-n", 2, write_script(START, EQUAL_GRADIENTS_OF_SHARDS))
    assert outcome.status == 0 and "replicas" not in warnings_of(outcome), outcome.text


def test_a_trained_tensor_outside_the_model_is_named_by_its_variable():
    outcome = rankwise("check", "-n", 2, write_script(START, UNREDUCED_TEMPERATURE))
    assert (outcome.first["name"], outcome.first["cause"]) == ("optimizer.0", "unreduced"), outcome.text
    assert {"label": "variable", "text": "temperature, which belongs to no module"} in outcome.first["details"]


@pytest.mark.parametrize(("words", "verdict"), [([], "rounding"), (["wrong_table"], "mismatch")])
def test_the_reference_takes_drawn_buffers_with_the_weights_and_no_others(words, verdict):
    outcome = rankwise("check", "-n", 2, write_script(START, DRAWN_BUFFERS), *words)
    assert outcome.verdict == verdict and "the reference began from the ranks'" in " ".join(outcome.text.split())
    assert not words or outcome.first["name"] == "table", outcome.text


def test_a_model_that_replaces_a_buffer_still_compiles_to_one_graph():
    outcome = rankwise("check", "-n", 1, write_script(START, COMPILED_WRITE_OF_BUFFER))
    assert outcome.verdict == "identical", outcome.text


def test_augmented_batches_are_joined_if_only_the_ranks_have_a_sampler():
    outcome = rankwise("check", "-n", 2, write_script(START, SAMPLER_ONLY_ON_RANKS))
    assert (outcome.verdict, outcome.report["warnings"]) == ("rounding", []), outcome.text


def test_equal_actions_for_other_observations_are_no_sign_of_tensor_parallelism():
    outcome = rankwise("check", "-n", 2, write_script(START, EQUAL_ACTIONS))
    assert (outcome.verdict, outcome.report["warnings"]) == ("consistent", []), outcome.text


@pytest.mark.parametrize(("source", "warnings"), [("torch", ["same_draws"]), ("numpy", ["same_draws"]), ("fixed", [])])
def test_ranks_that_draw_the_same_samples_for_wrapped_parts_get_a_warning(source, warnings):
    outcome = rankwise("check", "-n", 2, write_script(START, WRAPPED_PARTS), source)
    assert (outcome.verdict, warnings_of(outcome)) == ("identical", warnings), outcome.text


def test_a_short_check_whose_rounding_grows_too_fast_is_judged_step_by_step():
    script = write_script(START, CHAOTIC)
    outcome = rankwise("check", "-n", 2, "--steps", 6, script)
    assert outcome.verdict == "rounding" and outcome.report["sensitivity"] < 0.01, outcome.text
    outcome = rankwise("check", "-n", 2, "--steps", 6, script, "late_fault")
    assert (outcome.first["step"], outcome.first["cause"]) == (4, "scale"), outcome.text


@pytest.mark.parametrize("actions", ["sample", "best"])
def test_the_advice_on_data_from_no_loader_allows_for_rollouts(actions):
    outcome = rankwise("check", "-n", 2, write_script(START, ROLLOUTS), actions)
    assert outcome.verdict == "consistent" and "collects rollouts" in " ".join(outcome.text.split()), outcome.text


def test_a_resumed_run_with_a_wrong_collective_does_not_pass():
    script = write_script(START, RESUMES_WITH_WRONG_SCATTER)
    assert rankwise("check", "-n", 2, "--resume", script, "contiguous").status == 0
    outcome = rankwise("check", "-n", 2, "--resume", script, "strided")
    assert (outcome.verdict, outcome.first["cause"]) == ("failed", "transport"), outcome.text


@pytest.mark.parametrize(("gain", "verdict"), [(1.6e5, "rounding"), (1e6, "inconclusive")])
def test_a_coarse_check_in_float32_is_not_told_to_use_float32(gain, verdict):
    # The report quotes the script's path, and the folder is named after this test.
    outcome = rankwise("check", "-n", 2, write_script(START, MAGNIFIES_ROUNDING).name, gain)
    text = " ".join(outcome.text.split())
    assert outcome.verdict == verdict and "a lower learning rate" in text and "float32" not in text, text


def test_every_layout_gets_past_an_assertion_that_only_the_noise_fails():
    outcome = rankwise("check", "-n", 2, "--each", "a", "--each", "b", write_script(START, ASSERTS_EQUAL_BITS))
    assert [layout["verdict"] for layout in outcome.report["layouts"]] == ["rounding"] * 2, outcome.text


def test_the_table_of_layouts_is_followed_by_what_they_left_unchecked():
    script = write_script(START, LATE_WEIGHT)
    outcome = rankwise("check", "-n", 2, "--exclude", "late", "--each", "a", "--each", "b", script, 4)
    assert outcome.status == 0 and outcome.text.count("left out by --exclude") == 1, outcome.text
