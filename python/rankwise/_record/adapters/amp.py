"""GradScaler: cap its first scale, and notice the steps that it skips."""

from typing import Any

import torch
from torch.optim import Optimizer

from rankwise._record import current
from rankwise._record.patching import replaces


def pending_scale(optimizer: Optimizer) -> torch.Tensor | None:
    """The loss scale that the gradients still carry: a GradScaler leaves the unscaling to a fused optimizer."""
    return getattr(optimizer, "grad_scale", None)


def has_overflowed(optimizer: Optimizer) -> bool:
    """A GradScaler steps a fused optimizer on overflow too, and the optimizer then changes nothing."""
    return bool(getattr(optimizer, "found_inf", None))


def install() -> None:
    scaler = torch.amp.GradScaler
    create, step = scaler.__init__, scaler.step

    @replaces(scaler, "__init__")
    def capped(self: Any, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        if current.session is not None and current.session.trace.settings.loss_scale and self.is_enabled():
            self._init_scale = min(self._init_scale, current.session.trace.settings.loss_scale)
        if current.session is not None and self.is_enabled():
            current.session.state.add_loss_scale(self, lambda scaler: scaler.get_scale())

    @replaces(scaler, "step")
    def observed(self: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        before = current.session.optimizers.total if current.session else 0
        result = step(self, optimizer, *args, **kwargs)
        if current.session is not None and current.session.optimizers.total == before:
            current.session.optimizers.skipped(optimizer, self.get_scale())
        return result
