"""Hook PyTorch's modules, optimizers and backward() for --watch. The hooks change no result, and never raise."""

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._C import _functorch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._compile import _disable_dynamo
from torch.optim import Optimizer

from rankwise._linked import _recorder
from rankwise._record import models
from rankwise._record.param_groups import changes_nothing
from rankwise._record.patching import never_compiled, replaces, starts_no_graph
from rankwise._record.trace import rank_and_world
from rankwise._watch.passes import Passes, can_read
from rankwise._watch.steps import Steps


class Watch:
    """That of one process, from its first optimizer on."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._recorder: _recorder.StepRecorder | None = None
        self.passes = Passes(self.recorder, self.attempt)
        self.steps = Steps()
        self.is_on = False
        self._has_given_up = False
        self.is_stepping = False
        self.has_new_gradients = False

    def recorder(self) -> _recorder.StepRecorder:
        self._recorder = self._recorder or _recorder.StepRecorder(self._folder, *rank_and_world())
        return self._recorder

    @never_compiled
    def attempt(self, action: Callable[..., object], *arguments: Any) -> None:
        """A full disk, or a tensor that cannot be read, must not end the job that is being watched."""
        try:
            if self.is_on:
                action(*arguments)
        except Exception as error:
            self.is_on, self._has_given_up = False, True
            reason = f"the rank could not log them ({type(error).__name__}: {error})"
            print(f"rankwise: the steps from here on are not watched: {reason}", file=sys.stderr)
            with contextlib.suppress(Exception):
                self.recorder().end_step("", self.steps.last + 1, [], reason)

    def add_group(self, optimizer: Optimizer) -> None:
        self.is_on = not self._has_given_up
        self.attempt(self.steps.add_group, optimizer)

    def before_step(self, optimizer: Optimizer) -> None:
        if not all(can_read(tensor) for group in optimizer.param_groups for tensor in group["params"][:1]):
            return
        if not changes_nothing(optimizer, self.has_new_gradients):
            self.steps.record(self.recorder(), optimizer, self.passes.unsynchronised, self.has_new_gradients)
            self.passes.end_step()
            self.has_new_gradients = False

    def finish(self) -> None:
        """The program may have stopped at a NaN that no step followed."""
        if self._recorder is not None:
            self._recorder.end_step("", self.steps.last + 1, [], "")


_watch = Watch("")


@never_compiled
def _sees_plain_tensors() -> bool:
    """False in a recomputation during backward, in a tracer and under torch.func."""
    return (
        _watch.is_on
        and torch._C._current_graph_task_id() == -1
        and _functorch.peek_interpreter_stack() is None
        and not torch._C._is_tracing()
    )


def _hook_modules() -> None:
    call = nn.Module.__call__

    @replaces(nn.Module, "__call__")
    def watched(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or get_eval_frame_callback() is not None or not _sees_plain_tensors():
            return call(self, *args, **kwargs)
        watch, passes = _watch, _watch.passes
        watch.attempt(passes.before_call, self, args, kwargs)
        passes.depth += 1
        try:
            result = call(self, *args, **kwargs)
        finally:
            passes.depth -= 1
        watch.attempt(passes.after_call, self, result)
        return result


def _hook_backward() -> None:
    backward = torch.autograd.backward

    @replaces(torch.autograd, "backward")
    def watched(*args: Any, **kwargs: Any) -> None:
        if torch.compiler.is_compiling() or not _sees_plain_tensors():
            backward(*args, **kwargs)
            return
        _watch.has_new_gradients = True
        with contextlib.ExitStack() as hooks:
            _watch.attempt(_watch.passes.before_backward, hooks)
            backward(*args, **kwargs)
        _watch.attempt(_watch.passes.after_backward)


@_disable_dynamo
def _begin_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """With a closure, the gradients are read after its first evaluation."""
    closure = kwargs.get("closure", args[0] if args else None)
    if not callable(closure):
        _watch.attempt(_watch.before_step, optimizer)
        return args, kwargs
    unread = [optimizer]

    @starts_no_graph
    def reading() -> Any:
        loss = closure()
        if unread:
            _watch.attempt(_watch.before_step, unread.pop())
        return loss

    return (args, {**kwargs, "closure": reading}) if "closure" in kwargs else ((reading, *args[1:]), kwargs)


def _hook_optimizers() -> None:
    add_group, add_hooks = Optimizer.add_param_group, Optimizer.profile_hook_step

    @replaces(Optimizer, "add_param_group")
    def added(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        add_group(self, *args, **kwargs)
        _watch.add_group(self)

    # Only the outermost step counts, as when ZeroRedundancyOptimizer steps another.
    def add_hooks_and_watch(step: Callable[..., Any]) -> Callable[..., Any]:
        hooked = add_hooks(step)

        @starts_no_graph
        @functools.wraps(hooked)
        def watched(self: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or _watch.is_stepping:
                return hooked(self, *args, **kwargs)
            args, kwargs = _begin_step(self, args, kwargs)
            _watch.is_stepping = True
            try:
                return hooked(self, *args, **kwargs)
            finally:
                _watch.is_stepping = False

        return watched

    Optimizer.profile_hook_step = staticmethod(add_hooks_and_watch)  # type: ignore[method-assign, assignment]


def install(folder: str) -> None:
    """Log every step from now on in `folder`. A forked child begins anew, at its own first optimizer."""

    def begin() -> None:
        global _watch
        _watch = Watch(os.path.abspath(folder))

    begin()
    os.register_at_fork(after_in_child=begin)
    atexit.register(lambda: _watch.attempt(_watch.finish))
    models.install()
    _hook_modules()
    _hook_backward()
    _hook_optimizers()
