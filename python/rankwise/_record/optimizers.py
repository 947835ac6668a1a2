"""The steps of a program that has optimizers.

A step may take several calls of `step()`: one for each optimizer, or one for each group. It ends when a tensor that it
has updated is updated again, or when an optimizer that was made after it takes over.
"""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rankwise._record.parameters import Parameters
from rankwise._record.round_parameters import RoundParameters
from rankwise._record.trace import Trace

# A loss scale that has been halved this often without a finite gradient will not find one.
MOST_SKIPS = 20

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _tensors(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


@dataclass
class Known:
    """What is known of one optimizer."""

    number: int
    made_after: int  # Calls of step() on any optimizer before this one was made.
    groups: int = 0
    has_stepped: bool = False
    # In this round: the ids of the tensors that its step() held, and of those that had a gradient.
    held: set[int] = field(default_factory=set)
    moved: set[int] = field(default_factory=set)
    round: int = -1


@dataclass
class Running:
    """The outermost call of step() that has not returned."""

    known: Known
    held: set[int]
    moved: set[int] | None = None  # None until its gradients have been read.
    own_rates: list[Any] = field(default_factory=list)


class OptimizerSteps:
    def __init__(self, trace: Trace, parameters: Parameters) -> None:
        self._trace, self._parameters = trace, parameters
        self._known: weakref.WeakKeyDictionary[Optimizer, Known] = weakref.WeakKeyDictionary()
        self._holders: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._round = RoundParameters(trace, parameters, self._holder_of)
        self._holdings: dict[int, set[int]] = {}
        self.total = 0
        self.has_new_gradients = False
        self._depth = 0
        self._running: Running | None = None
        self._step_tensors: set[int] = set()
        self._ever_stepped: set[int] = set()
        self._calls: Counter[int] = Counter()
        self._due: Counter[int] | None = None  # The calls that the previous step made and this one has not.
        self._unstepped: list[str] = []
        self._skips = 0
        self._lowest_scale: float | None = None

    @property
    def exist(self) -> bool:
        return bool(self._known) or self.total > 0

    @property
    def is_stepping(self) -> bool:
        return self._depth > 0

    def _know(self, optimizer: Optimizer) -> Known:
        if optimizer not in self._known:
            self._known[optimizer] = Known(next(self._numbers), self.total)
        return self._known[optimizer]

    def add_group(self, optimizer: Optimizer) -> None:
        self._know(optimizer).groups += 1
        self._holders.update(dict.fromkeys(map(id, optimizer.param_groups[-1]["params"]), optimizer))

    def _holder_of(self, tensor: Tensor) -> Optimizer | None:
        """A wrapper may have put master weights in the place of what an optimizer was given."""
        optimizer = self._holders.get(id(tensor))
        if optimizer is not None and id(optimizer) not in self._holdings:
            self._holdings[id(optimizer)] = set(map(id, _tensors(optimizer)))
        return optimizer if optimizer is not None and id(tensor) in self._holdings[id(optimizer)] else None

    def close_round(self) -> None:
        """Before the next forward pass."""
        if self._round.has_steps:
            self._round.close()
            self._holdings.clear()
            self._trace.next_round()

    def _read_gradients(self, optimizer: Optimizer, running: Running) -> None:
        tensors = _tensors(optimizer)
        running.moved = {id(tensor) for tensor in tensors if tensor.grad is not None}
        # An earlier call in this round may have taken the gradients that are None now.
        tensors = [tensor for tensor in tensors if tensor.grad is not None or id(tensor) not in running.known.moved]
        # A GradScaler leaves the unscaling to a fused optimizer.
        self._round.read_gradients(optimizer, tensors, getattr(optimizer, "grad_scale", None))

    def _reading_after(self, closure: Callable[[], Any], optimizer: Optimizer, running: Running) -> Callable[[], Any]:
        def first_evaluation_is_read() -> Any:
            loss = closure()
            if running.moved is None:
                self._read_gradients(optimizer, running)
            self._trace.watch_clipping(False)
            return loss

        return first_evaluation_is_read

    def _changes_nothing(self, optimizer: Optimizer) -> bool:
        """A fused optimizer is stepped on overflow too, and `get_state_dict` steps one only to make its state."""
        is_dummy = not self.has_new_gradients and all(group.get("lr", 1) == 0 for group in optimizer.param_groups)
        return (is_dummy and not self._round.has_steps) or bool(getattr(optimizer, "found_inf", None))

    def _begin(self, optimizer: Optimizer, has_closure: bool) -> Running:
        known, tensors = self._know(optimizer), _tensors(optimizer)
        held = set(map(id, tensors))
        moved = held if has_closure else {id(tensor) for tensor in tensors if tensor.grad is not None}
        repeats = not known.moved.isdisjoint(moved) if moved else not known.held.isdisjoint(held)
        if known.round == self._trace.round and repeats:
            self.close_round()
        takes_over = not known.has_stepped and 0 < known.made_after == self.total
        if not self._round.has_steps and (takes_over or not self._step_tensors.isdisjoint(held)):
            self._next_step()
        if known.round != self._trace.round:
            known.round, known.held, known.moved = self._trace.round, set(), set()
        return Running(known, held)

    def _next_step(self) -> None:
        self._note_unstepped()
        if self._trace.step + 1 >= self._trace.settings.steps:
            self._stop()
        self._trace.step += 1
        alive = {known.number for known in self._known.values()}
        self._due = Counter({number: count for number, count in self._calls.items() if number in alive})
        self._step_tensors, self._calls = set(), Counter()

    def before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        self._trace.stop_if_looking_ahead()
        self._depth += 1
        self._trace.watch_clipping(False)
        if self._depth > 1:
            self._know(optimizer).has_stepped = True
            return None
        if self._changes_nothing(optimizer):
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        running = self._running = self._begin(optimizer, callable(closure))
        self._take_ranks_rates(optimizer, running)
        if not callable(closure):
            self._read_gradients(optimizer, running)
            return None
        reading = self._reading_after(closure, optimizer, running)
        return (
            (args, {**kwargs, "closure": reading}) if "closure" in kwargs else ((args[0], reading, *args[2:]), kwargs)
        )

    def _take_ranks_rates(self, optimizer: Optimizer, running: Running) -> None:
        rates = self._trace.settings.replay.get("learning_rates", [])[self.total : self.total + 1]
        own = [group.get("lr", 0.0) for group in optimizer.param_groups]
        if rates and len(rates[0]) == len(own) and rates[0] != [float(rate or 0) for rate in own]:
            detail = f"at step {self._trace.step}, {rates[0][0]:g} in place of {float(own[0] or 0):g}"
            self._trace.notice("learning_rate", detail)
            running.own_rates = own
            self._set_rates(optimizer, rates[0])

    @staticmethod
    def _set_rates(optimizer: Optimizer, rates: list[Any]) -> None:
        for group, rate in zip(optimizer.param_groups, rates, strict=False):
            group["lr"] = rate

    def after(self, optimizer: Optimizer, failed: bool = False) -> None:
        """A call that `failed` counts, so that the ranks keep in step, but the program may make it again."""
        self._depth = max(0, self._depth - 1)
        if self._depth > 0 or (running := self._running) is None:
            return
        self._running, known = None, running.known
        rates = [float(group.get("lr") or 0.0) for group in optimizer.param_groups]
        self._set_rates(optimizer, running.own_rates)
        self._round.read_updates(running.held)
        self._trace.event("step", step=self._trace.step, kind="optimizer", learning_rates=rates)
        self._step_tensors |= running.held
        self._ever_stepped |= running.held
        self.total += 1
        self._skips, self.has_new_gradients = 0, False
        # The program may scale the next group's gradients by a norm that it has taken already.
        self._trace.watch_clipping(True)
        if not failed:
            known.has_stepped = True
            known.held |= running.held
            known.moved |= running.moved or set()
            self._calls[known.number] += 1
            # Stopping now, not at the next step, lets a later pipeline stage stop too.
            if self._is_step_complete(optimizer, known) and self._trace.step + 1 >= self._trace.settings.steps:
                self.finish()
                self._trace.end_steps()

    def _is_step_complete(self, optimizer: Optimizer, known: Known) -> bool:
        if self._due is None:
            if self._trace.settings.steps > 1:
                return False
            self._due = Counter(other.number for other in self._never_stepped().values())
        self._due[known.number] -= 1
        if self._due[known.number] <= 0:
            del self._due[known.number]
        if self._due or self._trace.step > 0:
            return not self._due
        masters = [id(tensor) for tensor in _tensors(optimizer) if self._parameters.is_in_no_model(tensor)]
        return known.moved.issuperset(masters) and (
            len(optimizer.param_groups) >= known.groups or self._calls[known.number] >= known.groups
        )

    def _never_stepped(self) -> dict[Optimizer, Known]:
        def trains_others(optimizer: Optimizer) -> bool:
            trained = [id(tensor) for tensor in _tensors(optimizer) if tensor.requires_grad]
            return bool(trained) and self._ever_stepped.isdisjoint(trained)

        return {each: known for each, known in self._known.items() if not known.has_stepped and trains_others(each)}

    def _note_unstepped(self) -> None:
        names = [f"optimizer {known.number} ({type(each).__name__})" for each, known in self._never_stepped().items()]
        if names != self._unstepped and self._trace.is_open:
            self._unstepped = names
            self._trace.event("unstepped", optimizers=names, step=self._trace.step)

    def skipped(self, optimizer: Optimizer, scale: float) -> None:
        """A GradScaler found an overflow and left the step out."""
        self._skips += 1
        self._lowest_scale = min(scale, self._lowest_scale or scale)
        if self._skips >= MOST_SKIPS:
            self._lowest_scale = None
            self._read_gradients(optimizer, self._begin(optimizer, False))
            self._trace.event("step", step=self._trace.step, kind="optimizer")
            self._stop()

    def finish(self) -> None:
        """Records the weights that no optimizer here holds, as far as they have arrived from other ranks."""
        self._round.read_followed_updates()
        self._note_unstepped()
        if self._lowest_scale is not None:
            self._trace.notice("overflow", repr(self._lowest_scale))

    def _stop(self) -> None:
        self.finish()
        self._trace.stop()
