"""DistributedDataParallel and DataParallel."""

from torch import nn


def is_wrapping(module: nn.Module, child: str) -> bool:
    return child == "module" and isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)


def has_peers(wrapper: nn.Module) -> bool:
    group = getattr(wrapper, "process_group", None)
    return group is not None and group.size() > 1


def gradient_hooks(module: nn.Module) -> list[object]:
    return [hook for hook, _ in module.__dict__.get("_comm_hooks", ())]


def is_data_parallel(module: nn.Module) -> bool:
    return isinstance(module, nn.parallel.DistributedDataParallel) and has_peers(module)
