"""The steps of a program that has optimizers."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rankwise._hooks.models import Parameter
from rankwise._hooks.parameters import Parameters
from rankwise._hooks.trace import Trace

# A loss scale that has been halved this often without a finite gradient will not find one.
MOST_SKIPS = 20

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _tensors(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


class OptimizerSteps:
    def __init__(self, trace: Trace, parameters: Parameters) -> None:
        self._trace, self._parameters = trace, parameters
        self.counts: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self.total = 0
        self._depth = 0
        self._stepped: dict[int, tuple[list[Parameter], set[int]]] = {}
        self._own_rates: list[Any] = []
        self._skips = 0
        self._lowest_scale: float | None = None

    def close_round(self) -> None:
        """Before the next forward pass. A sharded or master-weight optimizer may have copied weights since its step."""
        if self._stepped:
            held = set().union(*(ids for _, ids in self._stepped.values()))
            for parameters, _ in self._stepped.values():
                late = self._parameters.record_updates([p for p in parameters if id(p.holder) in held], held)
                if late:
                    self._trace.notice("late_update")
                self._parameters.record_updates([p for p in parameters if id(p.holder) not in held], held)
            self._stepped.clear()
            self._trace.round += 1

    def _read_gradients(self, optimizer: Optimizer) -> None:
        held = set(map(id, _tensors(optimizer)))
        # A parameter that no optimizer holds may have been forgotten, so it is followed too.
        others = {id(tensor) for other in self.counts if other is not optimizer for tensor in _tensors(other)}
        parameters = [
            p
            for p in self._parameters.adopt_tensors(_tensors(optimizer))
            if p.holder.requires_grad and (id(p.holder) in held or id(p.holder) not in others)
        ]
        self._parameters.record_initial(parameters)
        self._parameters.record_gradients(parameters, held)
        self._stepped[id(optimizer)] = parameters, held

    def _reading_after(self, closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
        def first_evaluation_is_read() -> Any:
            loss = closure()
            if id(optimizer) not in self._stepped:
                self._read_gradients(optimizer)
            return loss

        return first_evaluation_is_read

    @property
    def is_stepping(self) -> bool:
        return self._depth > 0

    def before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        self._depth += 1
        if self._depth > 1:
            return None
        if id(optimizer) in self._stepped:
            self.close_round()
        if self.counts.setdefault(optimizer, 0) >= self._trace.settings.steps:
            self._stop()

        rates = self._trace.settings.replay.get("learning_rates", [])[self.total : self.total + 1]
        self._own_rates = [group.get("lr", 0.0) for group in optimizer.param_groups]
        if rates and len(rates[0]) == len(self._own_rates) and rates[0] != [float(r or 0) for r in self._own_rates]:
            own = float(self._own_rates[0] or 0)
            self._trace.notice(
                "learning_rate", f"at step {self.counts[optimizer]}, {rates[0][0]:g} in place of {own:g}"
            )
            self._set_rates(optimizer, rates[0])
        else:
            self._own_rates = []

        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._reading_after(kwargs["closure"], optimizer)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._reading_after(args[1], optimizer), *args[2:]), kwargs
        self._read_gradients(optimizer)
        return None

    @staticmethod
    def _set_rates(optimizer: Optimizer, rates: list[Any]) -> None:
        for group, rate in zip(optimizer.param_groups, rates, strict=False):
            group["lr"] = rate

    def after(self, optimizer: Optimizer) -> None:
        self._depth -= 1
        if self._depth > 0:
            return
        rates = [float(group.get("lr") or 0.0) for group in optimizer.param_groups]
        self._set_rates(optimizer, self._own_rates)
        self._parameters.record_updates(*self._stepped.setdefault(id(optimizer), ([], set())))
        self._trace.event("step", step=self.counts[optimizer], kind="optimizer", learning_rates=rates)
        self.counts[optimizer] += 1
        self.total += 1
        self._skips = 0

        # Stopping now, not at the next forward pass, lets a later pipeline stage stop too.
        steps, mine = self._trace.settings.steps, set(map(id, _tensors(optimizer)))
        due = [
            other
            for other, count in self.counts.items()
            if 0 < count < steps or (count == 0 and steps == 1 and mine.isdisjoint(map(id, _tensors(other))))
        ]
        if not due:
            self._stop()

    def skipped(self, optimizer: Optimizer, scale: float) -> None:
        """A GradScaler found an overflow and left the step out."""
        self._skips += 1
        self._lowest_scale = min(scale, self._lowest_scale or scale)
        if self._skips >= MOST_SKIPS:
            self._lowest_scale = None
            self._read_gradients(optimizer)
            self._trace.event("step", step=self.counts.get(optimizer, 0), kind="optimizer")
            self._stop()

    def finish(self) -> None:
        """The program ended by itself, so the weights that other ranks update have had time to arrive."""
        for parameters, held in self._stepped.values():
            self._parameters.record_updates([p for p in parameters if id(p.holder) not in held], held)
        self._note_overflow()

    def _note_overflow(self) -> None:
        if self._lowest_scale is not None:
            self._trace.notice("overflow", repr(self._lowest_scale))

    def _stop(self) -> None:
        self._note_overflow()
        self._trace.stop()
