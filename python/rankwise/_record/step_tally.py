"""Count the calls of `step()`, to tell where a training step begins and ends.

A step may take several calls: one for each optimizer, or one for each group. It ends when a tensor that it has updated
is updated again, or when an optimizer that was made after it takes over.
"""

import itertools
import weakref
from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor
from torch.optim import Optimizer

from rankwise._record.param_groups import tensors_of
from rankwise._record.parameters import Parameters
from rankwise._record.trace import Trace


@dataclass
class OptimizerHistory:
    number: int
    made_after: int  # Calls of step() on any optimizer before this one was made.
    groups: int = 0
    has_stepped: bool = False
    # In this iteration: the ids of the tensors that its step() held, and of those that had a gradient.
    held: set[int] = field(default_factory=set)
    moved: set[int] = field(default_factory=set)
    iteration: int = -1


class StepTally:
    def __init__(self, trace: Trace, parameters: Parameters) -> None:
        self._trace, self._parameters = trace, parameters
        self._histories: weakref.WeakKeyDictionary[Optimizer, OptimizerHistory] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self.total = 0
        self._step_tensors: set[int] = set()
        self._ever_stepped: set[int] = set()
        self._calls: Counter[int] = Counter()
        self._due: Counter[int] | None = None  # The calls that the previous step made and this one has not.
        self._unstepped: list[str] = []

    @property
    def has_optimizers(self) -> bool:
        return bool(self._histories) or self.total > 0

    def was_stepped(self, tensor: Tensor) -> bool:
        return id(tensor) in self._ever_stepped

    def history_of(self, optimizer: Optimizer) -> OptimizerHistory:
        if optimizer not in self._histories:
            self._histories[optimizer] = OptimizerHistory(next(self._numbers), self.total)
        return self._histories[optimizer]

    def begins_next_step(self, history: OptimizerHistory, held: set[int]) -> bool:
        """Asked of the first call in an iteration."""
        takes_over = not history.has_stepped and 0 < history.made_after == self.total
        return takes_over or not self._step_tensors.isdisjoint(held)

    def next_step(self) -> None:
        alive = {history.number for history in self._histories.values()}
        self._due = Counter({number: count for number, count in self._calls.items() if number in alive})
        self._step_tensors, self._calls = set(), Counter()

    def add_call(self, history: OptimizerHistory, held: set[int], moved: set[int], failed: bool) -> None:
        """A call that `failed` counts, so that the ranks keep in step, but the program may make it again."""
        self._step_tensors |= held
        self._ever_stepped |= held
        self.total += 1
        if not failed:
            history.has_stepped = True
            history.held |= held
            history.moved |= moved
            self._calls[history.number] += 1

    def completes_step(self, optimizer: Optimizer, history: OptimizerHistory, is_declared: bool) -> bool:
        """Takes the call off those that are due, so it must be asked once after each call that has not failed."""
        if self._due is None:
            if self._trace.settings.steps > 1:
                return False
            self._due = Counter(other.number for other in self._never_stepped().values())
        self._due[history.number] -= 1
        if self._due[history.number] <= 0:
            del self._due[history.number]
        if self._due or self._trace.step > 0 or is_declared:
            return not self._due
        masters = [id(tensor) for tensor in tensors_of(optimizer) if self._parameters.is_in_no_model(tensor)]
        return history.moved.issuperset(masters) and (
            len(optimizer.param_groups) >= history.groups or self._calls[history.number] >= history.groups
        )

    def _never_stepped(self) -> dict[Optimizer, OptimizerHistory]:
        def trains_others(optimizer: Optimizer) -> bool:
            trained = [id(tensor) for tensor in tensors_of(optimizer) if tensor.requires_grad]
            return bool(trained) and self._ever_stepped.isdisjoint(trained)

        histories = self._histories.items()
        return {each: history for each, history in histories if not history.has_stepped and trains_others(each)}

    def note_unstepped(self) -> None:
        unstepped = self._never_stepped().items()
        names = [f"optimizer {history.number} ({type(each).__name__})" for each, history in unstepped]
        if names != self._unstepped and self._trace.is_open:
            self._unstepped = names
            self._trace.record_unstepped(names)
