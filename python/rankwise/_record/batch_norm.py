"""BatchNorm uses each rank's own samples, so in a replay the reference normalises those apart."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rankwise._launch.imports import is_instance
from rankwise._record import current
from rankwise._record.patching import never_compiled, replaces

Groups = list[tuple[list[int], bool]]

# By the layer's weight or statistics: its groups in the last forward pass, for a recomputation.
_last_groups: dict[tuple[int, int], Groups] = {}


def is_per_rank(module: nn.Module) -> bool:
    if is_instance(module, "torchao.float8.float8_linear", "Float8Linear"):  # It scales by its largest input.
        return True
    per_rank = isinstance(module, nn.modules.batchnorm._BatchNorm) and not isinstance(module, nn.SyncBatchNorm)
    return per_rank and (module.training or module.running_mean is None)


@never_compiled
def _groups_of(rows: int, state: Tensor | None) -> Groups:
    session, key = current.session, (id(state), rows)
    if session is None:
        return []
    if not session.is_live or not session.calls.stack:
        return _last_groups.get(key, []) if torch._C._current_graph_task_id() != -1 else []
    call = session.calls.stack[-1]
    if isinstance(session.calls.modules[-1], nn.SyncBatchNorm):
        return []
    call.batch_statistics = True
    if session.trace.ranks is None:
        return []
    groups = _last_groups[key] = session.trace.ranks.normalisation_groups(call.name, rows)
    return groups


def install() -> None:
    original = F.batch_norm

    @replaces(F, "batch_norm")
    def apart(
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        is_seen = training and not torch.compiler.is_compiling() and type(input) is Tensor and input.dim() > 1
        groups = _groups_of(len(input), weight if running_mean is None else running_mean) if is_seen else []
        if not groups:
            return original(input, running_mean, running_var, weight, bias, training, *args, **kwargs)
        parts = []
        for rows, is_first_rank in groups:
            # The running statistics follow the first rank, whose buffers DistributedDataParallel gives to all.
            mean, variance = (s if s is None or is_first_rank else s.clone() for s in (running_mean, running_var))
            parts.append(original(input[rows], mean, variance, weight, bias, True, *args, **kwargs))
        order = torch.tensor([row for rows, _ in groups for row in rows], device=input.device).argsort()
        return torch.cat(parts)[order]

    apart.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
