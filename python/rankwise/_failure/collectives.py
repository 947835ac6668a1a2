"""Log this process's collectives, sends and receives. The work is done in src/failure/collectives/watch."""

import inspect
import os
import sys
from typing import Any

import torch
import torch.distributed as dist

from rankwise._launch.imports import after_import
from rankwise._linked import _watcher
from rankwise._record.patching import graph_classes, replaces

_is_installed = False
_wants_data = False


def install(folder: str, data: bool) -> None:
    """Log every call from now on in `folder`, in forked children too. With `data`, check tensors and look for races."""
    global _is_installed, _wants_data
    if not dist.is_available():
        return
    from rankwise._failure import call_context

    _wants_data = data
    _watcher.watch(os.path.abspath(folder), data, call_context)
    if not _is_installed:
        _is_installed = True
        _follow_default_group()
        _follow_batches()
        after_import("torch.distributed.pipelining.stage", _separate_first_receives)
        for graphs in graph_classes():
            _follow_captures(graphs)
        custom = getattr(torch, torch._C._get_privateuse1_backend_name(), None)
        for module in (torch.accelerator, torch.cuda, torch.xpu, *[custom] * hasattr(custom, "synchronize")):
            _follow_device_waits(module)


def _follow_default_group() -> None:
    from rankwise._failure import call_context

    c10d = dist.distributed_c10d
    make_group = c10d._new_process_group_helper
    signature = inspect.signature(make_group)

    # Join before the backend connects: after that, rank 0 may end at any moment, and its store with it.
    @replaces(c10d, "_new_process_group_helper")
    def join_and_make_group(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if not dist.is_initialized() and "fake" not in str(given["backend"]):
            call_context.join(given["store"], given["group_rank"], given["group_size"])
        made = make_group(*args, **kwargs)
        if _wants_data and isinstance(made[0], dist.ProcessGroup) and type(made[0]) is not dist.ProcessGroup:
            kind = type(made[0]).__name__
            print(f"rankwise: {kind} subclasses ProcessGroup, so its own methods are not watched", file=sys.stderr)
        return made

    os.register_at_fork(after_in_child=call_context.leave)
    if dist.is_initialized() and "fake" not in dist.get_backend():
        call_context.join(c10d._get_default_store(), dist.get_rank(), dist.get_world_size())


def _follow_batches() -> None:
    from rankwise._failure.call_context import id_of

    start, end = dist.ProcessGroup._start_coalescing, dist.ProcessGroup._end_coalescing

    @replaces(dist.ProcessGroup, "_start_coalescing")
    def start_batch(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> None:
        start(group, *args, **kwargs)
        _watcher.begin_batch(id_of(group))

    @replaces(dist.ProcessGroup, "_end_coalescing")
    def end_batch(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> dist.Work | None:
        work = None
        try:
            work = end(group, *args, **kwargs)
        finally:
            watched = _watcher.end_batch(id_of(group), work)
        return watched


def _separate_first_receives(module: Any) -> None:
    """In PyTorch 2.11 a stage's first exchange receives from both neighbours into one tensor, which it never reads."""
    stages = module._PipelineStageBase
    make = stages._get_init_p2p_neighbors_ops

    @replaces(stages, "_get_init_p2p_neighbors_ops")
    def with_own_tensors(stage: Any) -> Any:
        operations = make(stage)
        for operation in operations if _wants_data else ():
            operation.tensor = operation.tensor.clone()
        return operations


def _follow_captures(graphs: Any) -> None:
    begin, end = graphs.capture_begin, graphs.capture_end

    @replaces(graphs, "capture_begin")
    def begin_capture(*args: Any, **kwargs: Any) -> None:
        begin(*args, **kwargs)
        _watcher.note_capture(True)

    @replaces(graphs, "capture_end")
    def end_capture(graph: Any) -> None:
        _watcher.note_capture(False)
        end(graph)


def _follow_device_waits(module: Any) -> None:
    synchronize = module.synchronize

    @replaces(module, "synchronize")
    def wait_for_device(*args: Any, **kwargs: Any) -> None:
        synchronize(*args, **kwargs)
        if not torch.compiler.is_compiling():
            _watcher.note_device_wait()
