"""Hugging Face transformers: Trainer, on which TRL builds, and `tp_plan`, whose parameters are DTensors."""

from typing import Any

from torch import nn

from rankwise._launch.imports import after_import
from rankwise._record import current
from rankwise._record.patching import replaces

SCALE_ADVICE = (
    "Trainer's average_tokens_across_devices is on, so it expects a loss that is summed, divided by "
    "num_items_in_batch and multiplied by the number of ranks; if the model or compute_loss takes its own mean, "
    "use num_items_in_batch there or set average_tokens_across_devices=False"
)


def input_group(model: nn.Module) -> list[int] | None:
    for module in model.modules():
        mesh = module.__dict__.get("_device_mesh")
        if mesh is not None and (module.__dict__.get("_tp_size") or 1) > 1:
            ranks: list[int] = (mesh["tp"] if mesh.ndim > 1 else mesh).mesh.tolist()
            return ranks
    return None


def _hook_trainer(module: Any) -> None:
    if (get_batches := getattr(module.Trainer, "get_batch_samples", None)) is None:
        return

    @replaces(module.Trainer, "get_batch_samples")
    def observed(self: Any, *args: Any, **kwargs: Any) -> Any:
        batches, item_count = get_batches(self, *args, **kwargs)
        counts_all_ranks = getattr(self.args, "average_tokens_across_devices", False) and self.args.world_size > 1
        if current.session is not None and counts_all_ranks and item_count is not None:
            current.session.trace.note_fact("scale_advice", SCALE_ADVICE)
        return batches, item_count


def install() -> None:
    after_import("transformers.trainer", _hook_trainer)
