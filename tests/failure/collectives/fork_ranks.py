"""fork_ranks.py FOLDER MODULE.FUNCTION...: runs each function on three watched ranks, with its logs in
FOLDER/FUNCTION/evidence.

One import of torch serves them all.
"""

import importlib
import multiprocessing.connection
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from correct_calls import WORLD
from rankwise import _launcher
from rankwise._failure import collectives


def run_rank(rank, function, folder):
    collectives.install(str(folder), data=True)
    store = dist.FileStore(f"{folder.parent}.store", WORLD)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD)
    _unfinished = function(rank)  # Gloo must keep a call that cannot end.
    store.set(f"done/{rank}", "")
    store.wait([f"done/{other}" for other in range(WORLD)])
    _launcher.remove_openmp_registration(os.getpid())
    os._exit(0)


def main():
    torch.set_num_threads(1)
    for name in sys.argv[2:]:
        module, function = name.split(".")
        folder = Path(sys.argv[1], function, "evidence")
        folder.mkdir(parents=True, exist_ok=True)
        arguments = getattr(importlib.import_module(module), function), folder
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run_rank, args=(rank, *arguments), daemon=True) for rank in range(WORLD)]
        for rank in ranks:
            rank.start()
        while ranks:
            multiprocessing.connection.wait([rank.sentinel for rank in ranks])
            statuses = {rank: rank.exitcode for rank in ranks}
            if any(statuses.values()):
                sys.exit(f"a rank of {name} failed")
            ranks = [rank for rank, status in statuses.items() if status is None]


if __name__ == "__main__":
    main()
