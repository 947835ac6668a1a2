from collections.abc import Callable

from torch._C._distributed_c10d import ProcessGroup, Store

def run_trials(
    store: Store,
    new_group: Callable[[], ProcessGroup],
    rank: int,
    world: int,
    backend: str,
    device: str,
    folder: bytes,
    collect: bool,
    timeout_seconds: float,
    /,
) -> bool: ...
