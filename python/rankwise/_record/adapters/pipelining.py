"""torch.distributed.pipelining."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from rankwise._launch.imports import after_import
from rankwise._record import current
from rankwise._record.patching import replaces

# These methods of a stage run it on uninitialised memory, to learn its shapes.
SHAPE_INFERENCE = ("_forward_metadata_inference", "_backward_metadata_inference", "_shape_inference")


def around_shape_inference(context: Callable[[nn.Module], AbstractContextManager[None]]) -> None:
    """Each stage learns its shapes inside `context(its module)`."""

    def wrap(stage: Any, name: str) -> None:
        method = getattr(stage, name)

        @replaces(stage, name)
        def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
            with context(self.submod):
                return method(self, *args, **kwargs)

    def hook(module: Any) -> None:
        for name in SHAPE_INFERENCE:
            if hasattr(module.PipelineStage, name):
                wrap(module.PipelineStage, name)

    after_import("torch.distributed.pipelining", hook)


def _unrecorded(module: nn.Module) -> AbstractContextManager[None]:
    if current.session is None:
        return nullcontext()
    current.session.parameters.register(module)
    return current.session.paused()


def _record_as_one_pass(schedule: Any) -> None:
    step = schedule.step

    @replaces(schedule, "step")
    def observed(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (session := current.live()) is None:
            return step(self, *args, **kwargs)
        with session.schedule(self):
            return step(self, *args, **kwargs)


def _hook(module: Any) -> None:
    _record_as_one_pass(module.schedules.PipelineScheduleSingle)
    _record_as_one_pass(module.schedules.PipelineScheduleMulti)


def install() -> None:
    around_shape_inference(_unrecorded)
    after_import("torch.distributed.pipelining", _hook)
