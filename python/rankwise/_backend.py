"""The torch.distributed backend "rankwise". PyTorch calls `register` through the package's entry point."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from rankwise import _comm

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Backend, _DistributedBackendOptions

    Maker = Callable[[dist.Store, int, int], Backend]

ENGINES = ("shm", "gloo")


def register() -> None:
    accelerator = torch.accelerator.current_accelerator()
    devices = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    dist.Backend.register_backend("rankwise", _Creator(), extended_api=True, devices=devices)
    # A group's threads must have ended before the interpreter does, and its peers should see it leave and not die.
    atexit.register(_comm.leave_all)


class _Creator:
    def __init__(self) -> None:
        self._default_maker: Maker | None = None

    def __call__(self, group: _DistributedBackendOptions, maker: Maker | None) -> Backend:
        if maker is not None and not callable(maker):
            raise TypeError(
                'pg_options of the backend "rankwise" must be a function of (store, rank, world_size) that returns '
                f"the backend to run on, got {type(maker).__name__}"
            )
        # PyTorch passes pg_options to the default group alone, and lists no ranks for it.
        if not group.global_ranks_in_group:
            self._default_maker = maker
        maker = maker or self._default_maker
        rank, size, timeout = group.group_rank, group.group_size, group.timeout
        ranks = list(group.global_ranks_in_group or range(size))

        store, segment = _meet(group.store, rank, ranks, timeout)
        if maker is None and segment is not None:
            return _comm.in_shared_memory(segment, rank, ranks, timeout)
        inner = dist.ProcessGroupGloo(store, rank, size, timeout) if maker is None else maker(store, rank, size)
        if not isinstance(inner, torch._C._distributed_c10d.Backend):
            raise TypeError(
                f"pg_options must return a c10d backend such as ProcessGroupNCCL, got {type(inner).__name__}"
            )
        return _comm.over(inner, _device_for(inner), store, rank, ranks, timeout)


def _meet(store: dist.Store, rank: int, ranks: list[int], timeout: timedelta) -> tuple[dist.Store, str | None]:
    """Return a store for this group alone, and the name of its segment if it is to be in shared memory."""
    engine = os.environ.get("RANKWISE_ENGINE", "")
    if engine not in ("", *ENGINES):
        raise ValueError(f"RANKWISE_ENGINE is {engine!r}; a Python program can use {' or '.join(ENGINES)}")
    # A store may outlive a group and serve its successor, whose ranks must not read the old keys.
    store = dist.PrefixStore(f"rankwise/{store.add(f'rankwise/groups/{rank}', 1)}", store)
    keys = [f"rank/{peer}" for peer in range(len(ranks))]
    store.set(keys[rank], "\n".join([_comm.host_identity(), engine, _comm.unique_name()]))
    try:
        store.wait(keys, timeout)
    except RuntimeError as error:
        missing = [str(peer) for peer, key in zip(ranks, keys, strict=True) if not store.check([key])]
        raise dist.DistBackendError(
            f"joining the group on rank {ranks[rank]}: timed out after {timeout.total_seconds():g} s waiting for "
            f"rank{'s' if len(missing) > 1 else ''} {', '.join(missing)}"
        ) from error
    hosts, engines, names = zip(*(store.get(key).decode().split("\n") for key in keys), strict=True)
    if len(set(engines)) > 1:
        raise ValueError(f"RANKWISE_ENGINE must be the same on all ranks, got {list(engines)}")
    if engine == "shm" and len(set(hosts)) > 1:
        raise ValueError(f"RANKWISE_ENGINE is 'shm', but the ranks are on {len(set(hosts))} hosts")
    return store, names[0] if engine != "gloo" and len(set(hosts)) == 1 else None


def _device_for(backend: Backend) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or "cpu" in dist.Backend.backend_capability.get(backend.name(), []):
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())
