"""Record the calls of `step()` in a program that has optimizers. step_tally.py says which of them make one step.

A framework may declare that several calls are one.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rankwise._record import narrow_products, schedules
from rankwise._record.adapters import amp, deepspeed
from rankwise._record.iteration_parameters import IterationParameters
from rankwise._record.param_groups import changes_nothing, tensors_of
from rankwise._record.parameters import LossScale, Parameters
from rankwise._record.step_tally import OptimizerHistory, StepTally
from rankwise._record.tensors import gradient_of
from rankwise._record.trace import Trace

# A loss scale that has been halved this often without a finite gradient will not find one.
MAX_SKIPS = 20

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _with_gradients(tensors: list[Tensor]) -> set[int]:
    return {id(tensor) for tensor in tensors if gradient_of(tensor) is not None}


@dataclass
class RunningStep:
    """The outermost call of step() that has not returned."""

    history: OptimizerHistory
    held: set[int]
    groups: list[dict[str, Any]]
    moved: set[int] | None = None  # None until its gradients have been read.
    own_values: list[schedules.Group] = field(default_factory=list)


@dataclass
class DeclaredStep:
    """A framework's step, in which an optimizer is stepped on some of its master weights at a time."""

    optimizer: Optimizer
    groups: list[dict[str, Any]]
    masters: set[int]
    loss_scale: float


class OptimizerSteps:
    def __init__(self, trace: Trace, parameters: Parameters) -> None:
        self._trace = trace
        self._tally = StepTally(trace, parameters)
        self._holders: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._iteration = IterationParameters(trace, parameters, self._holder_of)
        self.used_gradients = self._iteration.used_gradients
        self.after_step: Callable[[], None] = lambda: None
        self._held_by_optimizer: dict[int, set[int]] = {}
        self.has_new_gradients = False
        self._depth = 0
        self._product_noise = contextlib.ExitStack()
        self._running: RunningStep | None = None
        self._declared: DeclaredStep | None = None
        self._is_unrecorded = False
        self._skips = 0
        self._lowest_scale: float | None = None

    @property
    def exist(self) -> bool:
        return self._tally.has_optimizers

    @property
    def total(self) -> int:
        """The calls of step() that have been recorded."""
        return self._tally.total

    @property
    def is_stepping(self) -> bool:
        return self._depth > 0 or self._running is not None

    @property
    def has_open_iteration(self) -> bool:
        """Whether an optimizer has stepped since the last forward pass."""
        return self._iteration.has_steps

    def holds(self, tensor: Tensor) -> bool:
        return id(tensor) in self._holders or self._tally.was_stepped(tensor)

    def add_group(self, optimizer: Optimizer) -> None:
        self._tally.history_of(optimizer).groups += 1
        self._holders.update(dict.fromkeys(map(id, optimizer.param_groups[-1]["params"]), optimizer))

    def _holder_of(self, tensor: Tensor) -> Optimizer | None:
        """A wrapper may have put master weights in the place of what an optimizer was given."""
        if self._declared is not None and id(tensor) in self._declared.masters:
            return self._declared.optimizer
        optimizer = self._holders.get(id(tensor))
        if optimizer is not None and id(optimizer) not in self._held_by_optimizer:
            self._held_by_optimizer[id(optimizer)] = set(map(id, tensors_of(optimizer)))
        return optimizer if optimizer is not None and id(tensor) in self._held_by_optimizer[id(optimizer)] else None

    def close_iteration(self) -> None:
        """End the iteration if an optimizer has stepped in it. Called before each forward pass."""
        if self._iteration.has_steps:
            self._iteration.close()
            self._held_by_optimizer.clear()
            self._trace.next_iteration()

    def _read_gradients(self, optimizer: Optimizer, running: RunningStep, scale: LossScale | None = None) -> None:
        tensors = tensors_of(optimizer)
        moved = _with_gradients(tensors)
        running.moved = moved | (running.moved or set())
        # An earlier call in this iteration may have taken the gradients that are None now.
        tensors = [tensor for tensor in tensors if id(tensor) in moved or id(tensor) not in running.history.moved]
        self._iteration.read_gradients(optimizer, tensors, scale or LossScale(amp.pending_scale(optimizer)))
        if self._trace.is_noisy and self._depth > 0 and narrow_products.may_multiply(optimizer):
            self._product_noise.enter_context(narrow_products.ProductNoise(self._trace))

    def _begin(self, optimizer: Optimizer, has_closure: bool) -> RunningStep:
        history, tensors = self._tally.history_of(optimizer), tensors_of(optimizer)
        held = set(map(id, tensors))
        moved = held if has_closure else _with_gradients(tensors)
        repeats = not history.moved.isdisjoint(moved) if moved else not history.held.isdisjoint(held)
        if history.iteration == self._trace.iteration and repeats:
            self.close_iteration()
        if not self._iteration.has_steps and self._tally.begins_next_step(history, held):
            self._next_step()
        if history.iteration != self._trace.iteration:
            history.iteration, history.held, history.moved = self._trace.iteration, set(), set()
        return RunningStep(history, held, optimizer.param_groups if self._declared is None else self._declared.groups)

    def _next_step(self) -> None:
        self._tally.note_unstepped()
        if self._trace.is_last_step:
            self.stop()
        self._trace.next_step()
        self._tally.next_step()

    def before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if self._is_unrecorded:
            return None
        self._trace.stop_if_looking_ahead()
        self._depth += 1
        self._trace.watch_clipping(False)
        if self._depth > 1:
            self._tally.history_of(optimizer).has_stepped = True
            self._iteration.read_state(optimizer, tensors_of(optimizer) if self._running else [], is_inner=True)
            return None
        if changes_nothing(optimizer, self.has_new_gradients or self._iteration.has_steps):
            return None
        if self._declared is not None:
            self._before_part(self._declared, optimizer, kwargs)
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        running = self._running = self._begin(optimizer, callable(closure))
        self._replay_rates(running)
        if not callable(closure):
            self._read_gradients(optimizer, running)
            return None

        def reading() -> Any:
            """The gradients are read after the closure's first evaluation."""
            self._product_noise.close()
            loss = closure()
            if running.moved is None:
                self._read_gradients(optimizer, running)
            self._trace.watch_clipping(False)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": reading}
        return (args[0], reading, *args[2:]), kwargs

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        self._is_unrecorded, before = True, self._is_unrecorded
        try:
            yield
        finally:
            self._is_unrecorded = before

    @contextlib.contextmanager
    def declared_step(self, optimizer: Optimizer, masters: list[Tensor], loss_scale: float) -> Iterator[None]:
        """All calls of step() inside count as one, which ends on leaving. Clipping also divides by `loss_scale`."""
        if self._declared is not None:
            yield
            return
        self._declared = DeclaredStep(optimizer, list(optimizer.param_groups), set(map(id, masters)), loss_scale)
        failed = True
        try:
            yield
            failed = False
        finally:
            self._end_call(optimizer, failed)
            self._declared = None

    def _before_part(self, declared: DeclaredStep, optimizer: Optimizer, options: dict[str, Any]) -> None:
        if self._running is None:
            self._running = self._begin(optimizer, False)
            self._replay_rates(self._running)
        else:
            self._tally.history_of(optimizer).has_stepped = True
        self._running.held |= set(map(id, tensors_of(optimizer)))
        if deepspeed.defers_unscaling(options):
            scale = LossScale(declared.loss_scale)
        else:
            scale = LossScale(amp.pending_scale(optimizer), declared.loss_scale)
        self._read_gradients(optimizer, self._running, scale)

    def _replay_rates(self, running: RunningStep) -> None:
        running.own_values = schedules.take_from_ranks(self._trace, running.groups, self.total)

    def after(self, optimizer: Optimizer, failed: bool = False) -> None:
        self._depth = max(0, self._depth - 1)
        if self._depth == 0:
            self._product_noise.close()
        if self._depth == 0 and self._declared is None:
            self._end_call(optimizer, failed)
        elif self._depth == 0:
            self._trace.watch_clipping(True)

    def _end_call(self, optimizer: Optimizer, failed: bool) -> None:
        if (running := self._running) is None:
            return
        self._running = None
        rates, others = schedules.rates_of(running.groups), schedules.hyperparameters_of(running.groups)
        for group, own in zip(running.groups, running.own_values, strict=False):
            group.update(own)
        self._iteration.read_updates(running.held)
        self._trace.record_step("optimizer", rates, others)
        self._tally.add_call(running.history, running.held, running.moved or set(), failed)
        self._skips, self.has_new_gradients = 0, False
        # The program may scale the next group's gradients by a norm that it has taken already.
        self._trace.watch_clipping(True)
        self.after_step()
        is_complete = not failed and self._tally.completes_step(optimizer, running.history, self._declared is not None)
        # A later pipeline stage would wait for the next step's inputs, so every stage must stop here.
        if is_complete and self._trace.is_last_step:
            self.finish()
            self._trace.end_steps()

    def skipped(self, optimizer: Optimizer, scale: float) -> None:
        """Count a step that a loss scaler skipped on overflow."""
        self._skips += 1
        self._lowest_scale = min(scale, self._lowest_scale or scale)
        if self._skips >= MAX_SKIPS:
            self._lowest_scale = None
            self._read_gradients(optimizer, self._begin(optimizer, False))
            self._trace.record_step("optimizer", None)
            self.stop()

    def finish(self) -> None:
        """Records the weights that no optimizer of this rank holds, as far as other ranks have sent them."""
        self._iteration.read_unheld_updates()
        self._tally.note_unstepped()
        if self._lowest_scale is not None:
            self._trace.note_fact("overflow", repr(self._lowest_scale))

    def stop(self) -> None:
        self.finish()
        self._trace.stop()
