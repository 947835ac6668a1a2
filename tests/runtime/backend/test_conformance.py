import conformance
import engines
import pytest
import torch
import torch.distributed as dist
from conformance import FLOATS, INTEGERS, Op, same, samples


@pytest.mark.ranks(1, 2, 3, 4, 7, init=False)
@pytest.mark.parametrize("engine", engines.FORKED)
def test_every_case_passes(engine, rank, world_size, tmp_path):
    engines.start(engine, dist.FileStore(str(tmp_path / "store"), -1), rank, world_size)
    assert len(engines.segments()) == (engine != "gloo")
    conformance.run_all()
    dist.destroy_process_group()


@pytest.mark.ranks(5, backend="rankwise")
def test_the_reduction_for_accelerators_has_the_bits_of_the_kernel(rank):
    factors = [0.1 + peer for peer in range(5)]
    ops = {name: getattr(Op, name) for name in ("SUM", "AVG", "PRODUCT", "MIN", "MAX")}
    for dtype in [*FLOATS, *INTEGERS]:
        inputs = samples(5, 300, dtype)
        if dtype.is_floating_point:
            more = {"PREMUL_SUM": dist._make_nccl_premul_sum(factors[rank])}
            inputs[1][:3] = torch.tensor([torch.nan, torch.inf, -0.0])
            for each in inputs[:1] + inputs[2:]:
                each[1:3] = torch.tensor([-torch.inf, 0.0])
        else:
            more = {name: getattr(Op, name) for name in ("BAND", "BOR", "BXOR")}
        for name, op in (ops | more).items():
            dist.all_reduce(data := inputs[rank].clone(), op)
            same(engines.probe().reduce_tensors(inputs, name, factors), data)
