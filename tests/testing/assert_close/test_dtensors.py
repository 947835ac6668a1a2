"""DTensors on two real ranks."""

import pytest
import rankwise
import torch
from agreement import assert_agrees, raised_by
from old_torch import IS_OLD
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor


@pytest.mark.ranks(2)
def test_dtensors_get_torchs_decisions_on_each_of_two_ranks(rank, mesh):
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
            torch_error = raised_by(torch.testing.assert_close, *inputs)
            error = raised_by(rankwise.assert_close, *inputs)
            if IS_OLD and (type(inputs[0]) is dict or first != second or first.is_partial()):
                torch_error = whole is bad  # Old PyTorch misses a mismatch on another rank.
            # In a container, PyTorch can raise another error while it formats its message. That still means not close.
            assert type(error) is (AssertionError if torch_error else type(None)), (first, second, error, torch_error)
        assert bool(rankwise.compare([actual], [expected])) == (whole is good)

    actual, expected = place(bad, Shard(0)), place(good, Shard(0))
    for inputs in ((actual, good), ([actual], [good])):
        assert type(raised_by(rankwise.compare, *inputs)) is type(raised_by(torch.testing.assert_close, *inputs))

    result = rankwise.compare({"w": actual}, {"w": expected})
    assert result.path == ("w",) and "differ are on rank 1" in result.message
    if rank == 1:
        assert result.max_abs_index == (1, 5) and "rank 1's part" in result.message and "[3:5, 0:6]" in result.message
        # Only rank 1 makes these calls: where PyTorch needs no other rank, Rankwise must not either.
        assert "[3:5, 0:6]" in (rankwise.compare if IS_OLD else assert_agrees)(actual, expected).message
        assert not rankwise.compare([place(bad, Replicate())], [place(good, Replicate())])

    def pending():
        return collectives.all_reduce(good, "sum", mesh)

    assert rankwise.compare(pending(), good * 2)
    assert rankwise.compare(pending(), good).cause == "scale"
