"""The whole parameters that fully_shard gathers for the forward and backward passes."""

from collections.abc import Iterable

from torch import Tensor, nn


def gathered_parameters(modules: Iterable[nn.Module]) -> dict[int, Tensor]:
    """By the id of the sharded parameter that each stands in for."""
    found = {}
    for module in modules:
        for group in module._get_fsdp_state()._fsdp_param_groups if hasattr(module, "_get_fsdp_state") else ():  # type: ignore[operator]
            for parameter in group.fsdp_params:
                if hasattr(parameter, "_unsharded_param"):
                    found[id(parameter.sharded_param)] = parameter._unsharded_param
    return found
