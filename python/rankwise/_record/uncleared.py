"""Notice gradients that a step has used, and to which the next step's backward pass adds."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from rankwise._record.layout import Parameter
from rankwise._record.tensors import gradient_of, local_data
from rankwise._record.trace import Trace, unobserved


@dataclass
class UsedGradient:
    holder: "weakref.ref[Tensor]"
    name: str
    size: float = 0.0  # After the step, and then before each backward pass.
    has_grown: bool = False

    def measure(self) -> float:
        gradient = None if (holder := self.holder()) is None else gradient_of(holder)
        if gradient is None or (data := local_data(gradient)) is None:
            return 0.0
        with unobserved():
            return float(data.abs().sum(dtype=torch.float32))


class UsedGradients:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._used: dict[int, UsedGradient] = {}

    def before_backward(self) -> None:
        """A gradient that has changed since the step may have been cleared, and then set from `autograd.grad`."""
        for key, used in list(self._used.items()):
            before, used.size = used.size, used.measure()
            if used.size == 0 or (used.size != before and not used.has_grown):
                del self._used[key]

    def after_backward(self) -> None:
        for used in self._used.values():
            used.has_grown |= used.measure() != used.size

    def before_step(self, held: Iterable[Parameter]) -> None:
        if not self._trace.settings.feeds_rules:
            return
        now = {id(p.holder): UsedGradient(weakref.ref(p.holder), p.name) for p in held}
        names = [used.name for key, used in self._used.items() if key in now and used.has_grown and used.measure() > 0]
        if names:
            self._trace.note_fact("uncleared", "\n".join([str(self._trace.step), *names]))
        self._used |= now

    def after_step(self, held: set[int]) -> None:
        for key in held & self._used.keys():
            self._used[key].size = self._used[key].measure()
