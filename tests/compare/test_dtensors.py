"""DTensors on two real ranks. This file is also the program that they run."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path


def test_dtensors_get_torchs_decisions_on_each_of_two_ranks(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, __file__, tmp_path / "store"], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr


def run_rank(rank, store):
    import rankwise
    import torch
    import torch.distributed as dist
    from agreement import assert_agrees, raised_by
    from torch.distributed import _functional_collectives as collectives
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    good = torch.arange(30.0).reshape(5, 6)
    bad = good.clone()
    bad[4, 5] += 1

    def place(whole, placement):
        if placement.is_partial():
            return DTensor.from_local(whole * (2 if rank else -1), mesh, [placement])
        return distribute_tensor(whole, mesh, [placement], src_data_rank=None)

    placements = [Shard(0), Shard(1), Replicate(), Partial()]
    for first, second, whole in ((a, b, c) for a in placements for b in placements for c in (good, bad)):
        actual, expected = place(whole, first), place(good, second)
        for inputs in ((actual, expected), ({"w": actual}, {"w": expected})):
            theirs = raised_by(torch.testing.assert_close, *inputs)
            ours = raised_by(rankwise.assert_close, *inputs)
            # In a container PyTorch can fail while it words its message, which is still a verdict.
            assert type(ours) is (AssertionError if theirs else type(None)), (first, second, ours, theirs)
        assert bool(rankwise.compare([actual], [expected])) == (whole is good)

    actual, expected = place(bad, Shard(0)), place(good, Shard(0))
    for inputs in ((actual, good), ([actual], [good])):
        assert type(raised_by(rankwise.compare, *inputs)) is type(raised_by(torch.testing.assert_close, *inputs))

    result = rankwise.compare({"w": actual}, {"w": expected})
    assert result.path == ("w",) and "differ are on rank 1" in result.message
    if rank == 1:
        assert result.max_abs_index == (1, 5) and "rank 1's part" in result.message and "[3:5, 0:6]" in result.message
        # Where PyTorch needs no other rank, neither do we.
        if hasattr(torch.testing._comparison, "_unwrap_dtensor_for_comparison"):
            assert "[3:5, 0:6]" in assert_agrees(actual, expected).message
        assert not rankwise.compare([place(bad, Replicate())], [place(good, Replicate())])

    def pending():
        return collectives.all_reduce(good, "sum", mesh)

    assert rankwise.compare(pending(), good * 2)
    assert rankwise.compare(pending(), good).cause == "scale"
    dist.destroy_process_group()


if __name__ == "__main__":
    import torch.distributed.tensor
    import torch.multiprocessing

    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), nprocs=2, start_method="fork")
