"""Asynchronous collectives: those of ProcessGroup, and the functional ones."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from rankwise._launch.imports import is_instance
from rankwise._record import current

if TYPE_CHECKING:
    from rankwise._linked._recorder import Settings

# Prefixes of the methods of ProcessGroup that every rank calls together, so that waiting at once cannot deadlock.
COLLECTIVES = ("all", "_all", "broadcast", "gather", "reduce", "_reduce", "scatter")


def _make_synchronous(name: str) -> None:
    start = getattr(torch.distributed.ProcessGroup, name)

    def waited(*args: Any, **kwargs: Any) -> Any:
        work = start(*args, **kwargs)
        if work is not None:
            work.wait()
        if current.session is not None and any(getattr(option, "asyncOp", False) for option in args):
            current.session.trace.note_fact("asynchronous")
        return work

    setattr(torch.distributed.ProcessGroup, name, waited)


def begin(settings: "Settings") -> None:
    for name in dir(torch.distributed.ProcessGroup) if settings.synchronous else ():
        if name.startswith(COLLECTIVES):
            _make_synchronous(name)


def unwrap(tensor: Any, unwrapped: Callable[[Any], Any]) -> Any:
    is_pending = is_instance(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor")
    return unwrapped(tensor.trigger_wait()) if is_pending else None
