"""Record an optimizer's state for each parameter, as it is when a step begins."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

from rankwise._linked._recorder import LocalTensor
from rankwise._record.layout import Parameter
from rankwise._record.models import read_parameter
from rankwise._record.tensors import local_data, placement_of
from rankwise._record.trace import Trace, unobserved


def _values_of(parameter: Parameter, value: object, slot: str) -> LocalTensor | None:
    if slot == "step" and isinstance(value, int | float | Tensor):
        return LocalTensor(torch.as_tensor(local_data(value) if isinstance(value, Tensor) else value).float())
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.dim() == 0:
        return None
    if value.shape == parameter.holder.shape:
        found = read_parameter(parameter, value)
        return LocalTensor(*found) if found else None
    # A factored moment, such as Adafactor's, can be placed only if it declares its place.
    data = local_data(value) if parameter.span is None else None
    return None if data is None else LocalTensor(data, placement_of(value, data))


class OptimizerStates:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._slots: dict[tuple[bool, int, str], set[str]] = {}

    def record(self, optimizer: Optimizer, parameters: Iterable[Parameter], is_inner: bool) -> None:
        """An inner optimizer is stepped by another, as ZeroRedundancyOptimizer's is."""
        trace = self._trace
        for p in () if trace.is_waiting or trace.settings.scouting else parameters:
            state = optimizer.state.get(p.holder)
            if read_parameter(p, p.holder) is None or not trace.selects(p.name, p.aliases):
                continue
            # State that has been dropped begins anew from zeros.
            slots = self._slots.setdefault((is_inner, p.model, p.name), set())
            dropped = {slot: 0 if slot == "step" else torch.zeros_like(p.holder) for slot in slots if not state}
            for slot, value in (state if isinstance(state, dict) and state else dropped).items():
                with unobserved():
                    if (values := _values_of(p, value, str(slot))) is not None:
                        if slot == "step" or getattr(value, "shape", None) == p.holder.shape:
                            slots.add(str(slot))
                        trace.record_lasting("optimizer_state", p.model, p.name, str(slot), True, values)
