"""Decide which calls of one process are recorded, and when a program with no optimizer has done enough."""

import contextlib
import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rankwise._hooks.backward import BackwardSteps
from rankwise._hooks.batches import Batches
from rankwise._hooks.calls import Calls
from rankwise._hooks.optimizers import OptimizerSteps
from rankwise._hooks.parameters import Parameters
from rankwise._hooks.patching import never_compiled
from rankwise._hooks.settings import Settings
from rankwise._hooks.tensors import local_data, tensors_in
from rankwise._hooks.trace import Trace

MOST_RECORDED_PASSES = 64
MOST_IDLE_PASSES = 2048


def _may_train() -> bool:
    """Whether the program's own code mentions training, so that its first model calls may be only an evaluation."""
    folder = os.path.join(sys.path[0], "")
    files = [file for module in list(sys.modules.values()) if (file := getattr(module, "__dict__", {}).get("__file__"))]
    own = [
        Path(file) for file in map(os.path.abspath, files) if file.startswith(folder) and "site-packages" not in file
    ]
    return any(
        re.search(rb"\.backward\(|\.optim\b|\.fit\(|Trainer", file.read_bytes()) for file in own if file.is_file()
    )


class Session:
    def __init__(self, settings: Settings) -> None:
        self.trace = Trace(settings)
        self.parameters = Parameters(self.trace)
        self.calls = Calls(self.trace, self.parameters)
        self.optimizers = OptimizerSteps(self.trace, self.parameters)
        self.backward = BackwardSteps(self.trace, self.parameters)
        self.batches = Batches(self.trace)
        self._thread: int | None = None
        self._paused = 0
        self._scheduled = False
        self._backward_in_schedule = False
        self._passes: Counter[tuple[int, object]] = Counter()
        self._may_train: bool | None = None

    @property
    def is_live(self) -> bool:
        """Not in a loader's worker, a recomputation during backward, or another thread than the one that trains."""
        return (
            not self._paused
            and not self.trace.ended
            and self._thread in (None, threading.get_ident())
            and torch._C._current_graph_task_id() == -1
            and torch.utils.data.get_worker_info() is None
        )

    @property
    def _has_optimizer(self) -> bool:
        return bool(self.optimizers.counts) or self.optimizers.total > 0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._paused += 1
        try:
            yield
        finally:
            self._paused -= 1

    def _count(self, what: object) -> int:
        self._passes[self.trace.round, what] += 1
        return self._passes[self.trace.round, what]

    def _begin_pass(self, what: object) -> None:
        if not self.optimizers.is_stepping:
            self.optimizers.close_round()
        self.backward.listening = False
        self.backward.before_forward()
        count = self._count(what)
        if count > MOST_IDLE_PASSES:
            self.trace.notice("idle", str(MOST_IDLE_PASSES))
            self.trace.stop()
        if count > self.trace.settings.steps and not (
            self._has_optimizer or self.backward.passes or self.backward.total
        ):
            if self._may_train is None:
                self._may_train = _may_train()
            if not self._may_train:
                self.trace.stop()

    def call(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.calls.stack:
            return self.calls.observe(module, run, args, kwargs)
        inputs = [tensor for _, tensor in tensors_in((args, kwargs))]
        # A loss or a transform between steps is not the start of the next one. Fake inputs are a tracer's.
        if next(module.parameters(), None) is None and self.parameters.name_of(module) is None:
            record = not self._has_parameterised_model() and bool(module._modules)
        else:
            record = not inputs or any(local_data(tensor) is not None for tensor in inputs)
        if record:
            self._thread = threading.get_ident()
            if not self._scheduled:
                self._begin_pass(id(module))
            self.parameters.adopt(module)
            training = torch.is_grad_enabled() or self._scheduled
            limit = MOST_RECORDED_PASSES if training else self.trace.settings.steps
            record = self._count((id(module), training)) <= limit
            if not record and training:
                self.trace.notice("passes_left_out")
        try:
            if record:
                return self.calls.observe(module, run, args, kwargs)
            with self.paused():
                return run(module, *args, **kwargs)
        finally:
            self.backward.listening = not self._scheduled

    def mark(self, name: str, tensor: torch.Tensor) -> None:
        if not self.calls.stack and not self.optimizers.is_stepping:
            self.optimizers.close_round()
        if self._count(("mark", name)) <= MOST_RECORDED_PASSES:
            self.calls.mark(name, tensor)

    def _has_parameterised_model(self) -> bool:
        return bool(self.parameters.all())

    @contextlib.contextmanager
    def schedule(self, schedule: object) -> Iterator[None]:
        """All the microbatches of a pipeline schedule count as one pass."""
        if self._scheduled:
            yield
            return
        self._begin_pass(id(schedule))
        self._scheduled, self._backward_in_schedule = True, False
        try:
            yield
        finally:
            self._scheduled = False
        if self._backward_in_schedule:
            self.after_backward()

    @never_compiled
    def before_backward(self) -> None:
        self.backward.listening = False
        if not self._scheduled:
            self.backward.before_backward()

    @never_compiled
    def after_backward(self) -> None:
        if self._scheduled:
            self._backward_in_schedule = True
        elif not self._has_optimizer and self.trace.is_open:
            self.backward.after_backward()
            self.backward.listening = True

    def add_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizers.counts[optimizer] = 0
        self.backward.forget()

    def finish(self) -> None:
        """The program ended by itself."""
        if not self.trace.ended:
            self.backward.close_round(last=True)
            self.optimizers.finish()
            self.trace.end(stopped=False)
