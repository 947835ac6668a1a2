"""torch.distributed.pipelining."""

from typing import Any

from rankwise._launch.imports import after_import
from rankwise._record import current
from rankwise._record.patching import replaces

# These methods of a stage run it on uninitialised memory, to learn its shapes.
SHAPE_INFERENCE = ("_forward_metadata_inference", "_backward_metadata_inference", "_shape_inference")


def _leave_unrecorded(stage: Any, name: str) -> None:
    method = getattr(stage, name)

    @replaces(stage, name)
    def unrecorded(self: Any, *args: Any, **kwargs: Any) -> Any:
        if current.session is None:
            return method(self, *args, **kwargs)
        current.session.parameters.register(self.submod)
        with current.session.paused():
            return method(self, *args, **kwargs)


def _record_as_one_pass(schedule: Any) -> None:
    step = schedule.step

    @replaces(schedule, "step")
    def observed(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (session := current.live()) is None:
            return step(self, *args, **kwargs)
        with session.schedule(self):
            return step(self, *args, **kwargs)


def _hook(module: Any) -> None:
    for name in SHAPE_INFERENCE:
        if hasattr(module.PipelineStage, name):
            _leave_unrecorded(module.PipelineStage, name)
    _record_as_one_pass(module.schedules.PipelineScheduleSingle)
    _record_as_one_pass(module.schedules.PipelineScheduleMulti)


def install() -> None:
    after_import("torch.distributed.pipelining", _hook)
