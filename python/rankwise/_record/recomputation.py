"""Record the outputs and draws that activation checkpointing computes again during a backward pass."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rankwise._linked._recorder import LocalTensor
from rankwise._record.parameters import Parameters
from rankwise._record.patching import never_compiled, starts_no_graph
from rankwise._record.tensors import local_data, tensors_in
from rankwise._record.trace import Trace, unobserved


def _is_in_checkpoint() -> bool:
    """Other code in a backward pass, such as an ODE's adjoint, rightly calls a module on new inputs."""
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        code = frame.f_code
        if code.co_name == "_engine_run_backward":
            return False
        place = f"{getattr(code, 'co_qualname', code.co_name)} {frame.f_globals.get('__name__')}".lower()
        if not place.partition(" ")[2].startswith("rankwise.") and ("checkpoint" in place or "recompute" in place):
            return True
    return False


class Recomputations:
    def __init__(self, trace: Trace, parameters: Parameters) -> None:
        self._trace, self._parameters = trace, parameters
        self._stack: list[tuple[int, str]] = []

    @never_compiled
    def _is_wanted(self) -> bool:
        return (
            self._trace.settings.feeds_rules
            and not self._trace.has_ended
            and torch._C._current_graph_task_id() != -1
            and torch.is_grad_enabled()
            and (bool(self._stack) or _is_in_checkpoint())
        )

    @never_compiled
    def _record(self, place: tuple[int, str], values: object, kind: str) -> None:
        self._trace.note_fact("recomputes")
        for slot, tensor in tensors_in(values):
            if (data := local_data(tensor)) is not None:
                with unobserved():
                    self._trace.record_for_rules("recomputed", *place, -1, kind or slot, LocalTensor(data))

    @starts_no_graph
    def call(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._is_wanted() or (name := self._parameters.name_of(module)) is None:
            return run(module, *args, **kwargs)
        self._stack.append(name)
        try:
            result = run(module, *args, **kwargs)
        finally:
            self._stack.pop()
        self._record(name, result, "")
        return result

    def note_draw(self, result: Tensor) -> None:
        """A recomputation stops at the last tensor that it needs, which may be a mask whose module never returns."""
        if self._is_wanted():
            self._record(self._stack[-1] if self._stack else (-1, ""), result, "draw")
