"""The recorder's work grows with the model, and not with the model times its optimizers."""

from pathlib import Path

from driver import RANKWISE, run_with_tools

PROGRAM = """
import sys, torch

model = torch.nn.Sequential(*[torch.nn.Linear(2, 2) for _ in range(int(sys.argv[1]))])
optimizers = [torch.optim.SGD([p], 0.1) for p in model.parameters()]
calls = 0

def count(frame, event, argument):
    global calls
    calls += 1

for step in range(3):
    if step == 2:
        sys.setprofile(None)
        print("calls", calls, flush=True)
    model(torch.ones(1, 2)).sum().backward()
    if step == 1:
        sys.setprofile(count)
    for optimizer in optimizers:
        optimizer.step()
"""


def calls_in_a_step(layers):
    Path("program.py").write_text(PROGRAM)
    done = run_with_tools(RANKWISE, "record", "--out", f"trace-{layers}", "program.py", layers)
    assert done.returncode == 0, done.stderr
    return int(done.stdout.split("calls ")[1].split()[0])


def test_eight_times_the_optimizers_take_about_eight_times_the_calls():
    assert 7 < calls_in_a_step(160) / calls_in_a_step(20) < 9
