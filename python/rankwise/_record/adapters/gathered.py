"""The whole parameters that FSDP gathers for the forward and backward passes."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

# The id of a parameter's module and its name there; the tensor that gets its gradient, and its part of that.
Gathered = tuple[tuple[int, str], tuple[Tensor, slice]]


def _of_fully_shard(module: Any) -> Iterator[Gathered]:
    state = module._get_fsdp_state()
    # In older releases a module has one group at most.
    for group in filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]):
        for parameter in (each for each in group.fsdp_params if hasattr(each, "_unsharded_param")):
            place = parameter._module_info
            yield (id(place.module), place.param_name), (parameter._unsharded_param, slice(None))


def _of_flat_parameter(flat: Any) -> Iterator[Gathered]:
    ends = itertools.accumulate(flat._numels_with_padding)
    parts = zip(ends, flat._numels_with_padding, flat._is_padding_mask, strict=True)
    spans = (slice(end - count, end) for end, count, is_padding in parts if not is_padding)
    for place, span in zip(flat._param_infos, spans, strict=True):
        yield (id(place.module), place.param_name), (flat, span)


def gathered_parameters(module: Any) -> Iterator[Gathered]:
    if hasattr(type(module), "_get_fsdp_state"):
        yield from _of_fully_shard(module)
    elif (flat := getattr(module.__dict__.get("_handle"), "flat_param", None)) is not None:
        yield from _of_flat_parameter(flat)
