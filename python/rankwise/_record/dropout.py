"""Remove dropout, which would make two correct runs differ, or notice its draws where it is kept."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from rankwise._launch.imports import after_import
from rankwise._record import current
from rankwise._record.patching import never_compiled, replaces
from rankwise._record.trace import Trace

# The position and keyword of each function's dropout probability.
DROPOUTS = dict.fromkeys(
    ["dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"], (1, "p")
) | {"scaled_dot_product_attention": (4, "dropout_p"), "multi_head_attention_forward": (10, "dropout_p")}

_on_dropout: Callable[[], None] | None = None


def begin(trace: Trace) -> None:
    global _on_dropout
    _on_dropout = None if trace.settings.keep_dropout else lambda: trace.note_fact("dropout")


@never_compiled
def _dropout_removed() -> None:
    if _on_dropout is not None:
        _on_dropout()


@never_compiled
def _dropout_kept() -> None:
    """Looks for draws at once, since a tracker such as Megatron's puts the generator's state back afterwards."""
    if (session := current.live()) is not None:
        session.trace.note_fact("kept_dropout")
        session.calls.note_unobserved_draws()


def _without_dropout(owner: Any, name: str, position: int, keyword: str) -> None:
    original = getattr(owner, name)
    scripted = getattr(original, "__prepare_scriptable__", lambda: original)
    default = 0.5 if owner is F and keyword == "p" else 0.0

    @replaces(owner, name)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        probability = args[position] if len(args) > position else kwargs.get(keyword, default)
        # A probability outside [0, 1] is left for PyTorch to refuse.
        if not isinstance(probability, int | float) or not 0 < probability <= 1:
            return original(*args, **kwargs)
        if _on_dropout is None:
            result = original(*args, **kwargs)
            if not torch.compiler.is_compiling():
                _dropout_kept()
            return result
        if not torch.compiler.is_compiling():
            _dropout_removed()
        if len(args) > position:
            return original(*args[:position], 0.0, *args[position + 1 :], **kwargs)
        return original(*args, **{**kwargs, keyword: 0.0})

    wrapper.__prepare_scriptable__ = scripted  # type: ignore[attr-defined]


def _unfuse_dropout() -> None:
    dropout = F.dropout

    # An accelerator's fused kernel shows no draw that the reference could be given. The form in place does.
    @replaces(F, "dropout")
    def unfused(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        is_recorded = not torch.compiler.is_compiling() and current.session is not None
        if is_recorded and p and training and not inplace and isinstance(input, torch.Tensor) and not input.is_cpu:
            return dropout(input.clone(), p, True, True)
        return dropout(input, p, training, inplace)

    unfused.__prepare_scriptable__ = lambda: dropout  # type: ignore[attr-defined]


def _remove_dropout(owner: Any, name: str, keyword: str) -> None:
    """Have the Python function `owner.name` called with 0 for `keyword`, if it has that parameter."""
    function = getattr(owner, name, None)
    parameters = list(inspect.signature(function).parameters) if inspect.isfunction(function) else []
    if keyword in parameters:
        _without_dropout(owner, name, parameters.index(keyword), keyword)


def _patch_flash_attention(interface: ModuleType) -> None:
    for name in list(vars(interface)):
        if name.startswith("flash_attn_"):
            _remove_dropout(interface, name, "dropout_p")


def _patch_fused_attention() -> None:
    """The kernels of flash-attn, xFormers and Transformer Engine do their own dropout."""
    after_import("flash_attn.flash_attn_interface", _patch_flash_attention)
    after_import("xformers.ops.fmha", lambda module: _remove_dropout(module, "memory_efficient_attention", "p"))
    after_import(
        "transformer_engine.pytorch",
        lambda module: _remove_dropout(getattr(module, "DotProductAttention", None), "__init__", "attention_dropout"),
    )


def install() -> None:
    _unfuse_dropout()
    for name, (position, keyword) in DROPOUTS.items():
        _without_dropout(F, name, position, keyword)
    update_weights = torch.nn.RNNBase._update_flat_weights

    # Recurrent layers pass their `dropout` attribute straight to the kernel. Each forward() begins with this method.
    @replaces(torch.nn.RNNBase, "_update_flat_weights")
    def without_dropout(self: torch.nn.RNNBase) -> None:
        if _on_dropout is not None and self.dropout:
            self.dropout = 0.0
            _dropout_removed()
        update_weights(self)

    _patch_fused_attention()
