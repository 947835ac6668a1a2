"""The steps of a program that has optimizers.

A step may take several calls of `step()`: one for each optimizer, or one for each group. It ends when a tensor that it
has updated is updated again, or when an optimizer that was made after it takes over. A framework may
declare that several calls are one.
"""

import contextlib
import itertools
import weakref
from collections import Counter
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
from rankwise._record.tensors import gradient_of
from rankwise._record.trace import Trace

# A loss scale that has been halved this often without a finite gradient will not find one.
MAX_SKIPS = 20

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _with_gradients(tensors: list[Tensor]) -> set[int]:
    return {id(tensor) for tensor in tensors if gradient_of(tensor) is not None}


@dataclass
class OptimizerState:
    number: int
    made_after: int  # Calls of step() on any optimizer before this one was made.
    groups: int = 0
    has_stepped: bool = False
    # In this iteration: the ids of the tensors that its step() held, and of those that had a gradient.
    held: set[int] = field(default_factory=set)
    moved: set[int] = field(default_factory=set)
    iteration: int = -1


@dataclass
class RunningStep:
    """The outermost call of step() that has not returned."""

    state: OptimizerState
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
        self._trace, self._parameters = trace, parameters
        self._states: weakref.WeakKeyDictionary[Optimizer, OptimizerState] = weakref.WeakKeyDictionary()
        self._holders: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._iteration = IterationParameters(trace, parameters, self._holder_of)
        self.used_gradients = self._iteration.used_gradients
        self.after_step: Callable[[], None] = lambda: None
        self._held_by_optimizer: dict[int, set[int]] = {}
        self.total = 0
        self.has_new_gradients = False
        self._depth = 0
        self._product_noise = contextlib.ExitStack()
        self._running: RunningStep | None = None
        self._declared: DeclaredStep | None = None
        self._is_unrecorded = False
        self._step_tensors: set[int] = set()
        self._ever_stepped: set[int] = set()
        self._calls: Counter[int] = Counter()
        self._due: Counter[int] | None = None  # The calls that the previous step made and this one has not.
        self._unstepped: list[str] = []
        self._skips = 0
        self._lowest_scale: float | None = None

    @property
    def exist(self) -> bool:
        return bool(self._states) or self.total > 0

    @property
    def is_stepping(self) -> bool:
        return self._depth > 0 or self._running is not None

    @property
    def has_open_iteration(self) -> bool:
        """Whether an optimizer has stepped since the last forward pass."""
        return self._iteration.has_steps

    def holds(self, tensor: Tensor) -> bool:
        return id(tensor) in self._holders or id(tensor) in self._ever_stepped

    def _state_of(self, optimizer: Optimizer) -> OptimizerState:
        if optimizer not in self._states:
            self._states[optimizer] = OptimizerState(next(self._numbers), self.total)
        return self._states[optimizer]

    def add_group(self, optimizer: Optimizer) -> None:
        self._state_of(optimizer).groups += 1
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
        tensors = [tensor for tensor in tensors if id(tensor) in moved or id(tensor) not in running.state.moved]
        self._iteration.read_gradients(optimizer, tensors, scale or LossScale(amp.pending_scale(optimizer)))
        if self._trace.is_noisy and self._depth > 0 and narrow_products.may_multiply(optimizer):
            self._product_noise.enter_context(narrow_products.ProductNoise(self._trace))

    def _begin(self, optimizer: Optimizer, has_closure: bool) -> RunningStep:
        state, tensors = self._state_of(optimizer), tensors_of(optimizer)
        held = set(map(id, tensors))
        moved = held if has_closure else _with_gradients(tensors)
        repeats = not state.moved.isdisjoint(moved) if moved else not state.held.isdisjoint(held)
        if state.iteration == self._trace.iteration and repeats:
            self.close_iteration()
        takes_over = not state.has_stepped and 0 < state.made_after == self.total
        if not self._iteration.has_steps and (takes_over or not self._step_tensors.isdisjoint(held)):
            self._next_step()
        if state.iteration != self._trace.iteration:
            state.iteration, state.held, state.moved = self._trace.iteration, set(), set()
        return RunningStep(state, held, optimizer.param_groups if self._declared is None else self._declared.groups)

    def _next_step(self) -> None:
        self._note_unstepped()
        if self._trace.is_last_step:
            self.stop()
        self._trace.next_step()
        alive = {state.number for state in self._states.values()}
        self._due = Counter({number: count for number, count in self._calls.items() if number in alive})
        self._step_tensors, self._calls = set(), Counter()

    def before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if self._is_unrecorded:
            return None
        self._trace.stop_if_looking_ahead()
        self._depth += 1
        self._trace.watch_clipping(False)
        if self._depth > 1:
            self._state_of(optimizer).has_stepped = True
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
            self._state_of(optimizer).has_stepped = True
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
        """A call that `failed` counts, so that the ranks keep in step, but the program may make it again."""
        if (running := self._running) is None:
            return
        self._running, state = None, running.state
        rates, others = schedules.rates_of(running.groups), schedules.hyperparameters_of(running.groups)
        for group, own in zip(running.groups, running.own_values, strict=False):
            group.update(own)
        self._iteration.read_updates(running.held)
        self._trace.record_step("optimizer", rates, others)
        self._step_tensors |= running.held
        self._ever_stepped |= running.held
        self.total += 1
        self._skips, self.has_new_gradients = 0, False
        # The program may scale the next group's gradients by a norm that it has taken already.
        self._trace.watch_clipping(True)
        self.after_step()
        if not failed:
            state.has_stepped = True
            state.held |= running.held
            state.moved |= running.moved or set()
            self._calls[state.number] += 1
            # A later pipeline stage would wait for the next step's inputs, so every stage must stop here.
            if self._is_step_complete(optimizer, state) and self._trace.is_last_step:
                self.finish()
                self._trace.end_steps()

    def _is_step_complete(self, optimizer: Optimizer, state: OptimizerState) -> bool:
        if self._due is None:
            if self._trace.settings.steps > 1:
                return False
            self._due = Counter(other.number for other in self._never_stepped().values())
        self._due[state.number] -= 1
        if self._due[state.number] <= 0:
            del self._due[state.number]
        if self._due or self._trace.step > 0 or self._declared is not None:
            return not self._due
        masters = [id(tensor) for tensor in tensors_of(optimizer) if self._parameters.is_in_no_model(tensor)]
        return state.moved.issuperset(masters) and (
            len(optimizer.param_groups) >= state.groups or self._calls[state.number] >= state.groups
        )

    def _never_stepped(self) -> dict[Optimizer, OptimizerState]:
        def trains_others(optimizer: Optimizer) -> bool:
            trained = [id(tensor) for tensor in tensors_of(optimizer) if tensor.requires_grad]
            return bool(trained) and self._ever_stepped.isdisjoint(trained)

        return {each: state for each, state in self._states.items() if not state.has_stepped and trains_others(each)}

    def _note_unstepped(self) -> None:
        names = [f"optimizer {state.number} ({type(each).__name__})" for each, state in self._never_stepped().items()]
        if names != self._unstepped and self._trace.is_open:
            self._unstepped = names
            self._trace.record_unstepped(names)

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
        self._note_unstepped()
        if self._lowest_scale is not None:
            self._trace.note_fact("overflow", repr(self._lowest_scale))

    def stop(self) -> None:
        self.finish()
        self._trace.stop()
