"""What DDP, FSDP and DTensor declare of a parameter: the ranks that share it, and how its gradient is reduced."""

import functools
import zlib
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import nn

from rankwise._linked._recorder import Declared, Reduction
from rankwise._record.adapters import ddp
from rankwise._record.adapters.dtensor import is_dtensor
from rankwise._record.layout import Parameter

UNDECLARED = Declared("", 0, Reduction.UNKNOWN)


def _label(ranks: list[int]) -> tuple[str, int]:
    return f"{min(ranks)}:{zlib.crc32(str(sorted(ranks)).encode()):x}", len(ranks)


@functools.lru_cache(256)
def _of_mesh(mesh: Any) -> tuple[str, int]:
    return _label(mesh.mesh.flatten().tolist())


@dataclass
class Wrapper:
    group: tuple[str, int]
    reduction: Reduction
    ignored: set[int]  # The ids of the parameters that it leaves to the program.


def _wrapper_of(module: Any, is_synchronised: bool) -> Wrapper | None:
    if ddp.is_data_parallel(module):
        reduction = Reduction.SUM if is_synchronised else Reduction.LEFT_OUT
        names = module.parameters_to_ignore
        ignored = {id(tensor) for name, tensor in module.module.named_parameters() if name in names} if names else set()
        group = _label(dist.get_process_group_ranks(module.process_group))
        return Wrapper(group, Reduction.BY_HOOK if ddp.gradient_hooks(module) else reduction, ignored)
    if "_handle" in module.__dict__ and ddp.has_peers(module) and module.__dict__.get("_inter_node_pg") is None:
        reduction = Reduction.SUM if module.__dict__.get("_comm_hook") is None else Reduction.BY_HOOK
        ignored = set(map(id, module._ignored_params))
        return Wrapper(_label(dist.get_process_group_ranks(module.process_group)), reduction, ignored)
    return None


class Declarations:
    """Those of one model, as they are now."""

    def __init__(self, root: nn.Module, unsynchronised: set[int]) -> None:
        """`unsynchronised` has the ids of the DDP modules whose last pass was under no_sync()."""
        self._by_owner: dict[int | None, Wrapper] = {}
        self.has_uneven_inputs = False  # In DDP's join(), which leaves its mark for good, ranks take different steps.
        pending: list[tuple[nn.Module, Wrapper | None]] = [(root, None)]
        seen: set[int] = set()
        while pending:
            module, outer = pending.pop()
            if id(module) not in seen:
                seen.add(id(module))
                self.has_uneven_inputs |= getattr(module.__dict__.get("_join_config"), "enable", False)
                if wrapper := _wrapper_of(module, id(module) not in unsynchronised) or outer:
                    self._by_owner[id(module)] = wrapper
                pending += [(child, wrapper) for child in module._modules.values() if child is not None]

    def of(self, parameter: Parameter) -> Declared:
        holder: Any = parameter.holder
        has_hook = bool(holder._post_accumulate_grad_hooks)
        if is_dtensor(holder):
            return Declared(*_of_mesh(holder.device_mesh), Reduction.BY_HOOK if has_hook else Reduction.SUM)
        wrapper = self._by_owner.get(parameter.owner)
        if wrapper is None or id(holder) in wrapper.ignored:
            return UNDECLARED
        return Declared(*wrapper.group, Reduction.BY_HOOK if has_hook else wrapper.reduction)
