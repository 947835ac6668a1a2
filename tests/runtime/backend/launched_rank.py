"""One rank under mpirun or torchrun: launched_rank.py ENGINE FOLDER [FAULT]

The rank runs the conformance suite, or injects the fault. It then writes a file in FOLDER with its count of segments.
"""

import os
import sys
from pathlib import Path

import conformance
import engines
import lost_peer
import torch.distributed as dist


def main():
    engine, folder, *fault = sys.argv[1:]
    rank = int(os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    world = int(os.environ.get("WORLD_SIZE") or os.environ["OMPI_COMM_WORLD_SIZE"])
    store = dist.FileStore(f"{folder}/store", -1)
    engines.start(engine, store, rank, world)
    of_world = len(engines.segments())
    if fault:
        culprit = world // 2
        lost_peer.inject(fault[0], "collective", rank, world, culprit)
        Path(folder, f"passed-{rank}").touch()
        store.set(f"raised/{rank}", "")
        store.wait([f"raised/{peer}" for peer in range(world) if peer != culprit])
        sys.exit(1)
    conformance.run_all()
    before = engines.segments()
    pair = dist.new_group([peer for peer in range(world) if peer // 2 == rank // 2], use_local_synchronization=True)
    dist.barrier(pair)
    Path(folder, f"passed-{rank}").write_text(f"{of_world} {len(engines.segments() - before)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
