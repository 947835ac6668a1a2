"""Start judging this process's operators, as RANKWISE_OPS says."""

import atexit
import contextlib
import os
from collections.abc import Iterator
from typing import Any

from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_post_hook

from rankwise._failure.hooks import call_before
from rankwise._linked import _operators
from rankwise._operators import places
from rankwise._record import models, trace
from rankwise._record.adapters import pipelining


@contextlib.contextmanager
def _unjudged(_: object) -> Iterator[None]:
    _operators.pause()
    try:
        yield
    finally:
        _operators.resume()


def install() -> None:
    text = os.environ["RANKWISE_OPS"]
    settings = _operators.Settings(text)

    @_disable_dynamo
    def after_step(optimizer: Any, *_: object) -> None:
        if places.count_step(optimizer) == settings.steps:
            trace.leave_with_peers(*trace.rank_and_world())

    if settings.device:
        from rankwise._record import devices

        devices.begin(settings.device)
    models.install()
    pipelining.around_shape_inference(_unjudged)
    register_optimizer_step_post_hook(after_step)
    places.traced_step = settings.traced_step
    _operators.judge(text, places)
    atexit.register(_operators.flush)
    call_before(os, "_exit", lambda *_: _operators.flush())
