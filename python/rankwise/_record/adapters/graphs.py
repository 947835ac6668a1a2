"""CUDA graphs. Reading a tensor during a capture is an error, and a replay calls no module and no optimizer."""

import contextlib
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rankwise._record import current
from rankwise._record.patching import graph_classes, never_compiled, replaces

if TYPE_CHECKING:
    from rankwise._record.session import Session

# The graph that is being captured, and the session that is set aside meanwhile.
_capture: "tuple[Any, Session] | None" = None
_with_steps: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _set_session_aside(graph: Any) -> None:
    global _capture
    if current.session is not None:
        _capture, current.session = (graph, current.session), None
        torch._C._autograd._enable_record_function(False)


def _restore_session() -> None:
    global _capture
    if _capture is not None:
        (graph, current.session), _capture = _capture, None
        torch._C._autograd._enable_record_function(True)
        current.session.trace.note_fact("graphs", "steps" if graph in _with_steps else "modules")


@never_compiled
def _note_step(*_: Any) -> None:
    if _capture is not None:
        _with_steps.add(_capture[0])


def follow(graphs: Any) -> None:
    begin, end, replay = graphs.capture_begin, graphs.capture_end, graphs.replay

    @replaces(graphs, "capture_begin")
    def begun(self: Any, *args: Any, **kwargs: Any) -> None:
        _set_session_aside(self)
        try:
            begin(self, *args, **kwargs)
        except BaseException:
            _restore_session()
            raise

    @replaces(graphs, "capture_end")
    def ended(self: Any) -> None:
        try:
            end(self)
        finally:
            _restore_session()

    # No later step could be seen, so the program would run to its end for nothing.
    @replaces(graphs, "replay")
    def replayed(self: Any) -> None:
        if current.session is not None and self in _with_steps:
            current.session.optimizers.stop()
        replay(self)


def _skip_warm_up(module: Any) -> None:
    make = module.graphs.make_graphed_callables

    # It calls the modules on samples, and passes uninitialised gradients back through them.
    @replaces(module.graphs, "make_graphed_callables")
    def unrecorded(*args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if current.session is None else current.session.paused():
            return make(*args, **kwargs)

    module.make_graphed_callables = unrecorded


def install() -> None:
    for module in (torch.cuda, torch.xpu):
        if hasattr(module, "make_graphed_callables"):
            _skip_warm_up(module)
    register_optimizer_step_pre_hook(_note_step)
    for graphs in graph_classes():
        follow(graphs)
