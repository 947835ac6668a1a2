"""How the ranks of a new group find each other in a store.

The store may hold the keys of earlier groups, and of ranks that died while they joined, as after a restart by torchrun.
So nothing is counted. Each rank asks under a fresh name of its own, and rank 0 answers with the name of this group.
"""

from __future__ import annotations

import time
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from rankwise._linked import _comm

_LONGEST_PAUSE = 0.05


def meet(store: Store, rank: int, ranks: list[int], card: str, timeout: timedelta) -> tuple[str, Store, list[str]]:
    """Return a name and a store that belong to this group alone, and the `card` of each of its ranks."""

    def absent(peers: list[int]) -> Exception:
        return dist.DistBackendError(
            f"joining the group on rank {ranks[rank]}: timed out after {timeout.total_seconds():g} s waiting for "
            f"rank{'s' if len(peers) > 1 else ''} {', '.join(str(ranks[peer]) for peer in peers)}"
        )

    lobby = PrefixStore("rankwise", store)
    name = _comm.unique_name()
    if rank != 0:
        lobby.set(f"asks/{rank}", name)
        try:
            lobby.wait([f"answer/{name}"], timeout)
        except RuntimeError as error:
            raise absent([0]) from error
        name = lobby.get(f"answer/{name}").decode()

    own = PrefixStore(name, lobby)
    keys = [f"card/{peer}" for peer in range(len(ranks))]
    own.set(keys[rank], card)
    missing = list(range(len(ranks)))
    deadline, pause = time.monotonic() + timeout.total_seconds(), 0.001
    while True:
        # Read before the cards: a rank whose card is there may already be asking for its next group.
        asking = {peer: lobby.get(f"asks/{peer}") for peer in missing if rank == 0 and lobby.check([f"asks/{peer}"])}
        missing = [peer for peer in missing if not own.check([keys[peer]])]
        if not missing:
            return name, own, [own.get(key).decode() for key in keys]
        if time.monotonic() > deadline:
            raise absent(missing)
        for peer in asking.keys() & missing:
            lobby.set(f"answer/{asking.pop(peer).decode()}", name)
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
