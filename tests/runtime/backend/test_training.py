"""PyTorch's own parallel wrappers, on the backend, against one process."""

import copy

import engines
import old_torch  # noqa: F401
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def model_and_batch():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 5)).double()
    return model, torch.randn(8, 6).double(), torch.randn(8, 5).double()


def train(model, step):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        step()
        optimizer.step()
    return [each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()]


def trained(model, inputs, targets):
    return train(model, lambda: nn.functional.mse_loss(model(inputs), targets).backward())


@pytest.mark.ranks(2, init=False)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2", "dtensor", "pipeline"])
@pytest.mark.parametrize("engine", ["shm", "gloo"])
def test_training_gives_the_weights_of_one_process(engine, wrapper, rank, tmp_path):
    engines.start(engine, dist.FileStore(str(tmp_path / "store"), -1), rank, 2)
    mesh = dist.init_device_mesh("cpu", (2,))
    model, inputs, targets = model_and_batch()
    expected = trained(copy.deepcopy(model), inputs, targets)
    own_batch = inputs.chunk(2)[rank], targets.chunk(2)[rank]

    if wrapper == "ddp":
        actual = trained(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4), *own_batch)
    elif wrapper == "fsdp2":
        fully_shard(model[0], mesh=mesh)
        actual = trained(fully_shard(model, mesh=mesh), *own_batch)
    elif wrapper == "dtensor":
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        actual = trained(model, inputs, targets)
    else:
        part, expected = (model[:2], expected[:2]) if rank == 0 else (model[2:], expected[2:])
        schedule = Schedule1F1B(PipelineStage(part, rank, 2, torch.device("cpu")), 4, nn.functional.mse_loss)
        actual = train(part, lambda: schedule.step(inputs) if rank == 0 else schedule.step(target=targets))
    assert mesh.get_group()._get_backend(torch.device("cpu")).name() == "rankwise"
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12)
