"""How the ranks of a new group find each other in a store.

The store may hold the keys of earlier groups, and of ranks that died while they joined, as after a restart by torchrun.
So no counter in it can be trusted. Each rank asks under a fresh name, and rank 0 replies with the group's name.
"""

from __future__ import annotations

import time
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from rankwise._linked import _comm

_LONGEST_PAUSE = 0.05


def join(store: Store, rank: int, ranks: list[int], info: str, timeout: timedelta) -> tuple[str, Store, list[str]]:
    """Return a name and a store that belong to this group alone, and the `info` of each of its ranks."""

    def timeout_error(peers: list[int]) -> Exception:
        return dist.DistBackendError(
            f"joining the group on rank {ranks[rank]}: timed out after {timeout.total_seconds():g} s waiting for "
            f"rank{'s' if len(peers) > 1 else ''} {', '.join(str(ranks[peer]) for peer in peers)}"
        )

    shared = PrefixStore("rankwise", store)
    name = _comm.unique_name()
    if rank != 0:
        shared.set(f"asks/{rank}", name)
        try:
            shared.wait([f"answer/{name}"], timeout)
        except RuntimeError as error:
            raise timeout_error([0]) from error
        name = shared.get(f"answer/{name}").decode()

    own = PrefixStore(name, shared)
    keys = [f"card/{peer}" for peer in range(len(ranks))]
    own.set(keys[rank], info)
    missing = list(range(len(ranks)))
    deadline, pause = time.monotonic() + timeout.total_seconds(), 0.001
    while True:
        # Read the requests first: a rank that has stored its info may already be asking for its next group.
        requests = {
            peer: shared.get(f"asks/{peer}") for peer in missing if rank == 0 and shared.check([f"asks/{peer}"])
        }
        missing = [peer for peer in missing if not own.check([keys[peer]])]
        if not missing:
            return name, own, [own.get(key).decode() for key in keys]
        if time.monotonic() > deadline:
            raise timeout_error(missing)
        for peer in requests.keys() & missing:
            shared.set(f"answer/{requests.pop(peer).decode()}", name)
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
