"""Connect PyTorch to the session of this process."""

import atexit
import functools
import multiprocessing.util
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

from rankwise._launch.imports import after_import
from rankwise._record import models, randomness
from rankwise._record.optimizers import Arguments
from rankwise._record.patching import never_compiled, replaces, starts_no_graph
from rankwise._record.session import Session
from rankwise._record.settings import Settings

# The methods of ProcessGroup that every rank calls together, so that waiting at once cannot deadlock.
COLLECTIVES = ("all", "_all", "broadcast", "gather", "reduce", "_reduce", "scatter")
DRY_PASSES = ("_forward_metadata_inference", "_backward_metadata_inference", "_shape_inference")

_session: Session | None = None


@never_compiled
def _live(called: nn.Module | None = None) -> Session | None:
    if _session is None or _session.is_live:
        return _session
    if called is not None:
        _session.note_unseen_call(called)
    return None


def _hook_modules() -> None:
    call, to_empty = nn.Module.__call__, nn.Module.to_empty

    # Global forward hooks would miss keyword arguments, and run before DTensor's own hook has reduced the output.
    @replaces(nn.Module, "__call__")
    def observed(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or get_eval_frame_callback() is not None:
            return call(self, *args, **kwargs)
        if (session := _live(self)) is None:
            return call(self, *args, **kwargs)
        return session.call(self, call, args, kwargs)

    @replaces(nn.Module, "to_empty")
    def materialised(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _session is not None:
            _session.trace.notice("meta_init")
        return to_empty(self, *args, **kwargs)


def _hook_optimizers() -> None:
    optimizers, backward = torch.optim.Optimizer, torch.autograd.backward
    add_group, add_hooks = optimizers.add_param_group, optimizers.profile_hook_step

    @replaces(optimizers, "add_param_group")
    def added(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        add_group(self, *args, **kwargs)
        if _session is not None:
            _session.add_group(self)

    @_disable_dynamo
    def failed(optimizer: torch.optim.Optimizer) -> None:
        if _session is not None:
            _session.optimizers.after(optimizer, failed=True)

    # PyTorch calls no hook after a step that raises, and the program may catch the exception and go on.
    def add_hooks_and_guard(step: Callable[..., Any]) -> Callable[..., Any]:
        hooked = add_hooks(step)

        @starts_no_graph
        @functools.wraps(hooked)
        def guarded(self: torch.optim.Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return hooked(self, *args, **kwargs)
            except Exception:
                failed(self)
                raise

        return guarded

    optimizers.profile_hook_step = staticmethod(add_hooks_and_guard)  # type: ignore[method-assign, assignment]

    @_disable_dynamo
    def before(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        return None if _session is None else _session.optimizers.before(optimizer, args, kwargs)

    @_disable_dynamo
    def after(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if _session is not None:
            _session.optimizers.after(optimizer)

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)

    @replaces(torch.autograd, "backward")
    def observed(tensors: Any, *args: Any, **kwargs: Any) -> None:
        session = None if torch.compiler.is_compiling() else _live()
        if session is not None:
            session.before_backward()
            tensors = _scaled_losses(tensors, session.trace.settings.loss_factor)
        if not torch.compiler.is_compiling() and _session is not None:
            _session.trace.stop_if_looking_ahead()
        backward(tensors, *args, **kwargs)
        if session is not None:
            session.after_backward()


def _scaled_losses(roots: Any, factor: float) -> Any:
    """Only scalars are losses. A pipeline stage's outputs get gradients that have the factor already."""
    if factor == 1:
        return roots
    if isinstance(roots, list | tuple):
        return [_scaled_losses(root, factor) for root in roots]
    with torch.enable_grad():
        return roots * factor if isinstance(roots, torch.Tensor) and roots.numel() == 1 else roots


def _hook_scaler(kind: Any) -> None:
    create, step = kind.__init__, kind.step

    @replaces(kind, "__init__")
    def capped(self: Any, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        if _session is not None and _session.trace.settings.loss_scale and self.is_enabled():
            self._init_scale = min(self._init_scale, _session.trace.settings.loss_scale)

    @replaces(kind, "step")
    def observed(self: Any, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        before = _session.optimizers.total if _session else 0
        result = step(self, optimizer, *args, **kwargs)
        if _session is not None and _session.optimizers.total == before:
            _session.optimizers.skipped(optimizer, self.get_scale())
        return result


def _hook_loaders() -> None:
    fetch = _BaseDataLoaderIter.__next__

    @replaces(_BaseDataLoaderIter, "__next__")
    def observed(self: _BaseDataLoaderIter) -> Any:
        if (session := _live()) is None:
            return fetch(self)
        with session.paused():
            try:
                return session.batches.observe(self, fetch)
            finally:
                session.calls.ignore_draws()


def _hook_pipelining(module: Any) -> None:
    def as_dry_pass(name: str) -> None:
        method = getattr(module.PipelineStage, name)

        # It runs on uninitialised memory.
        @replaces(module.PipelineStage, name)
        def unrecorded(self: Any, *args: Any, **kwargs: Any) -> Any:
            if _session is None:
                return method(self, *args, **kwargs)
            _session.parameters.adopt(self.submod)
            with _session.paused():
                return method(self, *args, **kwargs)

    def as_one_pass(kind: Any) -> None:
        step = kind.step

        @replaces(kind, "step")
        def observed(self: Any, *args: Any, **kwargs: Any) -> Any:
            if (session := _live()) is None:
                return step(self, *args, **kwargs)
            with session.schedule(self):
                return step(self, *args, **kwargs)

    for name in filter(lambda name: hasattr(module.PipelineStage, name), DRY_PASSES):
        as_dry_pass(name)
    as_one_pass(module.schedules.PipelineScheduleSingle)
    as_one_pass(module.schedules.PipelineScheduleMulti)


def _make_collectives_synchronous() -> None:
    group = torch.distributed.ProcessGroup

    def wait_in(name: str) -> None:
        start = getattr(group, name)

        def waited(*args: Any, **kwargs: Any) -> Any:
            work = start(*args, **kwargs)
            if work is not None:
                work.wait()
            if _session is not None and any(getattr(option, "asyncOp", False) for option in args):
                _session.trace.notice("asynchronous")
            return work

        setattr(group, name, waited)

    for name in dir(group):
        if name.startswith(COLLECTIVES):
            wait_in(name)


def install() -> None:
    models.install()
    randomness.install()
    _hook_modules()
    _hook_optimizers()
    _hook_scaler(torch.amp.GradScaler)
    _hook_loaders()
    after_import("torch.distributed.pipelining", _hook_pipelining)


def _new_session(settings: Settings) -> None:
    global _session
    _session = Session(settings)
    randomness.begin(_session.trace)


def _finish() -> None:
    if _session is not None:
        _session.finish()


def _in_forked_child(settings: Settings) -> None:
    """It may be a rank, or a loader's worker, which seeds itself and is never live."""
    _new_session(settings)
    multiprocessing.util.Finalize(None, _finish, exitpriority=0)


def _abandon() -> None:
    global _session
    if _session is not None:
        _session.trace.watch_clipping(False)
    _session = None


def begin() -> None:
    settings = Settings.from_environment()
    _new_session(settings)
    atexit.register(_finish)
    os.register_at_fork(after_in_child=_abandon)
    multiprocessing.util.register_after_fork(torch, lambda _: _in_forked_child(settings))
    if settings.threads:
        torch.set_num_threads(settings.threads)
    if settings.synchronous:
        _make_collectives_synchronous()
    # The modules inside a compiled graph could not be perturbed.
    if settings.noise_seed or settings.eager:
        after_import("torch._dynamo", lambda _: torch.compiler.set_stance("force_eager"))


@never_compiled
def mark(name: str, tensor: Tensor) -> None:
    if (session := _live()) is not None:
        session.mark(name, tensor)
