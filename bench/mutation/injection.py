"""Importing this plants the fault that MUTATION describes, on one rank of a job of several. See bench/mutations.py.

It prints what it did as one line of JSON, after the word MUTATED.
"""

import json
import os
import random
import re
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

SPEC = json.loads(os.environ.get("MUTATION", "null"))
WRAPPERS = re.compile(r"^module\.|_fsdp_wrapped_module\.?|_checkpoint_wrapped_module\.?")


def local(tensor: Any) -> Tensor:
    tensor = getattr(tensor, "_local_tensor", tensor)
    return (tensor.wait() if hasattr(tensor, "wait") else tensor).data


def corrupt(tensor: Tensor, name: str, replacement: Tensor | None) -> None:
    """Moves a run of elements to their faulty values, as many as it takes to reach the size that was asked for."""
    values = tensor.double().flatten()
    if SPEC["kind"] == "scale":
        change = values * SPEC["size"]
    else:
        derived = {"zero": torch.zeros_like(values), "swap": values.roll(len(values) // 2)}
        faulty = derived.get(SPEC["kind"], replacement)
        if faulty is None or faulty.numel() != len(values):
            return
        start = random.Random(SPEC["seed"]).randrange(len(values))
        change = (faulty.double().flatten() - values).roll(-start)
        wanted = SPEC["size"] * values.norm()
        change[int((change.square().cumsum(0) < wanted**2).sum()) + 1 :] = 0
        change = (change * min(1, wanted / change.norm().clamp(min=1e-300))).roll(start)
    tensor.copy_((values + change).view(tensor.shape))
    error = (tensor.double().flatten() - values).norm().item()
    print("\nMUTATED", json.dumps({"name": WRAPPERS.sub("", name), "error": error}), flush=True)


class Injector:
    def __init__(self) -> None:
        self.step = 0
        self.is_done = False
        self.name = ""
        self.parameter: Tensor | None = None
        self.previous: Tensor | None = None
        self.own: Tensor | None = None
        self.first_call = nn.modules.module.register_module_forward_pre_hook(self.choose)

    def choose(self, model: nn.Module, _: object) -> None:
        self.first_call.remove()
        choice = random.Random(SPEC["seed"]).choice
        if SPEC["phase"] == "forward":
            modules = [(name, each) for name, each in model.named_modules() if not each._modules]
            self.name, module = choice([pair for pair in modules if not isinstance(pair[1], nn.Dropout | nn.Identity)])
            module.register_forward_hook(self.after_call)
        else:
            self.name, self.parameter = choice([pair for pair in model.named_parameters() if local(pair[1]).numel()])
            self.parameter.register_hook(lambda gradient: setattr(self, "own", gradient.clone()))

    def offer(self, tensor: Tensor, replacement: Tensor | None) -> None:
        if self.step == SPEC["step"] and not self.is_done and tensor.numel():
            self.is_done = True
            corrupt(tensor, self.name, replacement)
        elif self.step < SPEC["step"]:
            self.previous = tensor.clone()

    def after_call(self, _: nn.Module, __: object, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        # A pipeline's dry pass and a recomputation are no part of the forward pass.
        is_dry = any("inference" in frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
        if output.is_floating_point() and torch._C._current_graph_task_id() == -1 and not is_dry:
            self.offer(local(output), self.previous)

    def before_gradients_are_used(self, *_: object) -> None:
        if SPEC["phase"] == "backward" and self.parameter is not None and self.parameter.grad is not None:
            self.offer(local(self.parameter.grad), self.own if SPEC["kind"] == "unreduce" else self.previous)
        elif SPEC["phase"] == "update" and self.parameter is not None:
            self.previous = local(self.parameter).clone()

    def after_step(self, *_: object) -> None:
        if SPEC["phase"] == "update" and self.parameter is not None:
            self.offer(local(self.parameter), self.previous)
        self.step += 1


def precede(owner: Any, name: str, action: Callable[[], None]) -> None:
    original = getattr(owner, name)

    def preceded(*args: Any, **kwargs: Any) -> Any:
        action()
        return original(*args, **kwargs)

    setattr(owner, name, preceded)


def install() -> None:
    injector = Injector()
    create = torch.optim.Optimizer.__init__

    def created(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        create(optimizer, *args, **kwargs)
        precede(optimizer, "step", injector.before_gradients_are_used)
        optimizer.register_step_post_hook(injector.after_step)

    torch.optim.Optimizer.__init__ = created
    precede(nn.utils, "clip_grad_norm_", injector.before_gradients_are_used)


if SPEC and os.environ["WORLD_SIZE"] != "1" and int(os.environ["RANK"]) == SPEC["rank"]:
    install()
