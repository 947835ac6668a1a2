"""Hook PyTorch's modules, optimizers, backward() and loaders, and connect them to the session of this process."""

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
from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from rankwise._linked._recorder import Settings, stop_following_streams, track_origins, watch_draws, watch_reads
from rankwise._record import (
    adapters,
    batch_norm,
    current,
    devices,
    dropout,
    kernels,
    models,
    numbers,
    options,
    randomness,
    resuming,
    unwritten,
)
from rankwise._record.batches import batch_of
from rankwise._record.devices import counting
from rankwise._record.optimizers import Arguments
from rankwise._record.patching import never_compiled, replaces, starts_no_graph
from rankwise._record.session import Session
from rankwise._record.trace import rank_and_world

# Marked here and not where it is defined, since processes that are not recorded import `current` too.
_live = never_compiled(current.live)


def _hook_modules() -> None:
    call = nn.Module.__call__

    # Global forward hooks would miss keyword arguments, and run before DTensor's own hook has reduced the output.
    @replaces(nn.Module, "__call__")
    def observed(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or get_eval_frame_callback() is not None:
            return call(self, *args, **kwargs)
        if (session := _live(self)) is not None:
            return session.call(self, call, args, kwargs)
        if current.session is not None:
            return current.session.recomputations.call(self, call, args, kwargs)
        return call(self, *args, **kwargs)


def _hook_buffers() -> None:
    def on_new_buffer(module: nn.Module, key: str, buffer: Any) -> None:
        if not torch.compiler.is_compiling() and current.session is not None and isinstance(buffer, Tensor):
            current.session.state.on_new_buffer(key, buffer)

    nn.modules.module.register_module_buffer_registration_hook(never_compiled(on_new_buffer))


def _hook_optimizers() -> None:
    optimizers, backward = torch.optim.Optimizer, torch.autograd.backward
    add_group, add_hooks = optimizers.add_param_group, optimizers.profile_hook_step

    @replaces(optimizers, "add_param_group")
    def added(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        add_group(self, *args, **kwargs)
        if current.session is not None:
            current.session.optimizers.add_group(self)
            current.session.backward.forget()
            current.session.calls.note_optimizer()

    @_disable_dynamo
    def after(optimizer: torch.optim.Optimizer, *_: Any, failed: bool = False) -> None:
        if current.session is not None:
            current.session.optimizers.after(optimizer, failed)

    # PyTorch calls no hook after a step that raises, and the program may catch the exception and go on.
    def add_hooks_and_guard(step: Callable[..., Any]) -> Callable[..., Any]:
        hooked = add_hooks(step)

        @starts_no_graph
        @functools.wraps(hooked)
        def guarded(self: torch.optim.Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return hooked(self, *args, **kwargs)
            except Exception:
                after(self, failed=True)
                raise

        return guarded

    optimizers.profile_hook_step = staticmethod(add_hooks_and_guard)  # type: ignore[method-assign, assignment]

    @_disable_dynamo
    def before(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        return None if current.session is None else current.session.optimizers.before(optimizer, args, kwargs)

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)

    @replaces(torch.autograd, "backward")
    def observed(tensors: Any, *args: Any, **kwargs: Any) -> None:
        session = None if torch.compiler.is_compiling() else _live()
        if session is not None:
            session.before_backward(tensors)
            tensors = _scaled_losses(tensors, session.calls.loss_factor(tensors))
        if not torch.compiler.is_compiling() and current.session is not None:
            current.session.trace.stop_if_looking_ahead()
        if session is None:
            backward(tensors, *args, **kwargs)
            return
        with session.own_gradients.recording():
            backward(tensors, *args, **kwargs)
        session.after_backward()


def _scaled_losses(roots: Any, factor: float) -> Any:
    """Only scalars are losses. A pipeline stage's outputs get gradients that have the factor already."""
    if factor == 1:
        return roots
    if isinstance(roots, list | tuple):
        return [_scaled_losses(root, factor) for root in roots]
    with torch.enable_grad():
        return roots * factor if isinstance(roots, torch.Tensor) and roots.numel() == 1 else roots


def _hook_loaders() -> None:
    create, fetch = _BaseDataLoaderIter.__init__, _BaseDataLoaderIter.__next__
    set_epoch, count = DistributedSampler.set_epoch, DataLoader.__len__

    @replaces(DataLoader, "__len__")
    def joined_length(self: DataLoader[Any]) -> int:
        length = count(self)
        lengths: dict[str, int] = {} if current.session is None else current.session.trace.replay.get("lengths", {})
        return lengths.get(str(length), length)

    @replaces(DistributedSampler, "set_epoch")
    def noted(self: DistributedSampler[Any], epoch: int) -> None:
        set_epoch(self, epoch)
        if current.session is not None:
            current.session.trace.note_fact("sets_epoch")

    @replaces(_BaseDataLoaderIter, "__init__")
    def prepared(self: _BaseDataLoaderIter, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        if (session := _live()) is not None:
            session.batches.prepare(self)

    @replaces(_BaseDataLoaderIter, "__next__")
    def observed(self: _BaseDataLoaderIter) -> Any:
        if (session := _live()) is None:
            return batch_of(fetch(self))
        with session.paused():
            try:
                return session.batches.observe(self, fetch)
            finally:
                session.calls.ignore_draws()


def install() -> None:
    models.install()
    dropout.install()
    batch_norm.install()
    unwritten.install()
    numbers.install()
    options.install()
    resuming.install()
    _hook_modules()
    _hook_buffers()
    _hook_optimizers()
    _hook_loaders()
    for install_adapter in adapters.INSTALLERS:
        install_adapter()


def _new_session(settings: Settings, is_forked: bool = False) -> None:
    current.session = Session(settings)
    dropout.begin(current.session.trace)
    randomness.begin(current.session.trace, is_forked)


def _finish() -> None:
    if current.session is not None:
        current.session.finish()


def _in_forked_child(settings: Settings) -> None:
    """The child may be a rank, or a loader's worker, which seeds itself and is never live."""
    _new_session(settings, is_forked=True)
    multiprocessing.util.Finalize(None, _finish, exitpriority=0)


def _drop_session() -> None:
    if current.session is not None:
        current.session.trace.watch_clipping(False)
    watch_reads(False)
    watch_draws(None)
    track_origins(False)
    stop_following_streams()
    current.session = None


def begin() -> None:
    settings = Settings(os.environ["RANKWISE_RECORD"])
    _new_session(settings)
    atexit.register(_finish)
    os.register_at_fork(after_in_child=_drop_session)
    multiprocessing.util.register_after_fork(torch, lambda _: _in_forked_child(settings))
    if settings.threads:
        torch.set_num_threads(settings.threads)
    kernels.begin(settings.keep_kernels)
    if settings.spawns and rank_and_world()[1] == 1:
        counting.install(settings.one_device)
    devices.begin(settings.device)
    for start in adapters.STARTERS:
        start(settings)


@never_compiled
def mark(name: str, tensor: Tensor) -> None:
    if (session := _live()) is not None:
        session.mark(name, tensor)
