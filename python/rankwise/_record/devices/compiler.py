"""Dynamo knows PyTorch's functions by identity. It must know their replacements too, whichever came first."""

import sys
from types import FunctionType
from typing import Any

import torch

from rankwise._launch.imports import after_import
from rankwise._record.devices import streams


def _fold_both(variables: Any) -> None:
    """Where Dynamo evaluates a function while it compiles, let it evaluate the original and the replacement."""
    functions = [f for owner in (torch, torch.cuda, torch.accelerator) for f in vars(owner).values()]
    pairs = [(f, f.__wrapped__) for f in functions if type(f) is FunctionType and hasattr(f, "__wrapped__")]
    for table in (variables.constant_fold_functions, variables.constant_fold_functions_need_guards):
        for pair in pairs:
            if any(function in table for function in pair):
                table.update(dict.fromkeys(pair))


def _trace_stand_ins(classes: Any) -> None:
    """Dynamo would take these for a device's own streams and events, and put them in the graph."""
    classes.UserDefinedClassVariable._in_graph_classes().difference_update((streams.Stream, streams.Event))


def install() -> None:
    """Call this after all replacements have been made."""
    after_import("torch._dynamo.variables.torch", _fold_both)
    after_import("torch._dynamo", lambda dynamo: _trace_stand_ins(dynamo.variables.user_defined))
    if (rules := sys.modules.get("torch._dynamo.trace_rules")) is not None:
        rules.clear_lru_cache()
