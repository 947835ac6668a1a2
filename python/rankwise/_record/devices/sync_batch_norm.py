"""SyncBatchNorm on a CPU, for which PyTorch has no kernels."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rankwise._record.patching import replaces


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on the sum, so its gradient is summed too."""

    @staticmethod
    def forward(context: Any, values: Tensor, group: Any) -> Tensor:
        context.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradient, context.group), None


def _update_running_statistics(layer: nn.SyncBatchNorm, mean: Tensor, unbiased_variance: Tensor) -> None:
    assert layer.num_batches_tracked is not None
    layer.num_batches_tracked.add_(1)
    momentum = 1 / layer.num_batches_tracked.item() if layer.momentum is None else layer.momentum
    for running, batch in (layer.running_mean, mean), (layer.running_var, unbiased_variance):
        assert running is not None
        running.copy_((1 - momentum) * running + momentum * batch.detach())


def _normalise(layer: nn.SyncBatchNorm, batch: Tensor) -> Tensor:
    # In float64, the variance can be taken from the sum of squares, and so one collective is enough.
    values = batch.double().movedim(1, -1)
    rows = values.reshape(-1, batch.size(1))
    own = torch.stack([rows.sum(0), rows.square().sum(0), rows.new_full(rows.shape[1:], len(rows))])
    total, squares, count = _SumOverRanks.apply(own, layer.process_group)
    mean = total / count
    variance = (squares / count - mean.square()).clamp_min(0)
    if layer.track_running_stats:
        with torch.no_grad():
            _update_running_statistics(layer, mean, variance * count / (count - 1))
    result: Tensor = (values - mean) * torch.rsqrt(variance + layer.eps)
    if layer.weight is not None:
        result = result * layer.weight
    if layer.bias is not None:
        result = result + layer.bias
    return result.movedim(-1, 1).to(batch.dtype)


def install() -> None:
    forward = nn.SyncBatchNorm.forward

    @replaces(nn.SyncBatchNorm, "forward")
    def synchronised(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        if not (self.training and dist.is_initialized()):
            return forward(self, input)
        if dist.get_world_size(self.process_group) == 1:
            return nn.modules.batchnorm._BatchNorm.forward(self, input)
        self._check_input_dim(input)
        return _normalise(self, input)

    # All that this method does is to refuse a CPU.
    @replaces(nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle")
    def accepted(self: nn.Module, module: nn.Module) -> None:
        pass
