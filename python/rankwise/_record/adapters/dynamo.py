"""torch.compile."""

import sys
from typing import TYPE_CHECKING

import torch

from rankwise._launch.imports import after_import

if TYPE_CHECKING:
    from rankwise._linked._recorder import Settings

WRAPPED = "_orig_mod"


def begin(settings: "Settings") -> None:
    # A noise run cannot perturb the modules inside a compiled graph.
    if settings.noise_seed or settings.eager:
        after_import("torch._dynamo", lambda _: torch.compiler.set_stance("force_eager"))


def has_compiled() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo is not None and dynamo.counters["stats"]["unique_graphs"] > 0
