"""The steps of a program that has no optimizer.

Nothing tells when its own reductions are done, so a gradient is read at its last moment: as it is cleared, or when the
next forward pass finds the weights changed. Backward passes with neither between them accumulate into one step.
"""

from typing import Any

import torch
from torch import Tensor

from rankwise._hooks.models import Parameter
from rankwise._hooks.parameters import Parameters
from rankwise._hooks.patching import never_compiled, replaces
from rankwise._hooks.tensors import local_data
from rankwise._hooks.trace import Trace
from rankwise._linked import _watcher

MOST_ACCUMULATED = 32


def _sample(parameter: Parameter) -> Tensor:
    found = parameter.read(parameter.holder)
    with _watcher.Unseen():
        values = found[0].flatten() if found else torch.empty(0)
        return values[:: max(1, len(values) // 64)].clone()


class BackwardSteps:
    def __init__(self, trace: Trace, parameters: Parameters) -> None:
        self._trace, self._parameters = trace, parameters
        self.total = 0
        self.passes = 0
        self.listening = False
        self._patched = False
        self._trained: list[Parameter] = []
        self._unread: list[Parameter] = []
        self._samples: list[Tensor] = []

    def before_backward(self) -> None:
        if len(self._unread) < len(self._trained):
            self.close_round()

    def after_backward(self) -> None:
        self._watch_clearing()
        self.passes += 1
        self._trained = [p for p in self._parameters.all() if p.holder.requires_grad]
        self._parameters.record_initial(self._trained)
        self._unread = list(self._trained)
        self._samples = [_sample(p) for p in self._trained]

    def before_forward(self) -> None:
        cleared = len(self._unread) < len(self._trained)
        moved = not all(map(torch.equal, self._samples, map(_sample, self._trained)))
        if cleared or moved or self.passes >= MOST_ACCUMULATED:
            self.close_round()

    def _read(self, parameters: list[Parameter]) -> None:
        self._parameters.record_gradients(parameters, {id(p.holder) for p in parameters})
        read = set(map(id, parameters))
        self._unread = [p for p in self._unread if id(p) not in read]

    def close_round(self, last: bool = False) -> None:
        if not self.passes:
            return
        self._read(self._unread)
        self._parameters.record_updates(self._trained, {id(p.holder) for p in self._trained})
        self._trace.event("step", step=self.total, kind="backward")
        self.total += 1
        if not last and (self.total >= self._trace.settings.steps or self.passes >= MOST_ACCUMULATED):
            self._trace.stop()
        self.forget()
        self._trace.round += 1

    def forget(self) -> None:
        self.passes, self._trained, self._unread, self._samples = 0, [], [], []

    @never_compiled
    def _clearing(self, holder: Tensor | None, gradient: Tensor | None) -> None:
        if not self.listening or not self._unread:
            return

        def address(tensor: Tensor | None) -> int | None:
            data = None if tensor is None else local_data(tensor)
            return None if data is None or data.numel() == 0 else data.data_ptr()

        target = address(gradient)
        self._read([p for p in self._unread if p.holder is holder or (target and address(p.holder.grad) == target)])

    def _watch_clearing(self) -> None:
        if self._patched:
            return
        self._patched = True
        zero_, slot = Tensor.zero_, torch._C.TensorBase.__dict__["grad"]

        @replaces(Tensor, "zero_")
        def zero_after_reading(tensor: Tensor) -> Tensor:
            if not torch.compiler.is_compiling():
                self._clearing(None, tensor)
            return zero_(tensor)

        @never_compiled
        def assign(tensor: Tensor, value: Any = None) -> None:
            if value is None:
                self._clearing(tensor, None)
            slot.__set__(tensor, value)

        Tensor.grad = property(slot.__get__, assign, assign)  # type: ignore[assignment]
