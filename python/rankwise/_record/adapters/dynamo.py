"""torch.compile."""

import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from rankwise._launch.imports import after_import

if TYPE_CHECKING:
    from rankwise._linked._recorder import Settings

WRAPPED = "_orig_mod"

# The functions that have been compiled, as "forward (model.py:12)", with the names of their backends.
regions: dict[str, str] = {}


def _follow_regions(output_graph: ModuleType, settings: "Settings") -> None:
    from torch._dynamo import exc, lookup_backend

    compile_graph = output_graph.OutputGraph.call_user_compiler

    def compile_region(self: Any, *arguments: Any) -> Any:
        code = self.co_fields
        region = f"{code['co_name']} ({os.path.basename(code['co_filename'])}:{code['co_firstlineno']})"
        region = region.removeprefix("torch_dynamo_")
        # Under DDP, the graph is first split by an object that holds the backend.
        splitter = getattr(self.compiler_fn, "__self__", None)
        owner, name = (
            (splitter, "backend_compile_fn") if hasattr(splitter, "backend_compile_fn") else (self, "compiler_fn")
        )
        own = getattr(owner, name)
        regions.setdefault(region, getattr(own, "__name__", type(own).__name__))
        is_left_out = settings.compiled_regions and region not in settings.compiled_regions
        if is_left_out and settings.compile_backend == "eager":
            raise exc.SkipFrame
        backend = "eager" if is_left_out else settings.compile_backend
        setattr(owner, name, lookup_backend(backend) if backend else own)
        try:
            return compile_graph(self, *arguments)
        finally:
            setattr(owner, name, own)

    output_graph.OutputGraph.call_user_compiler = compile_region


def begin(settings: "Settings") -> None:
    # A noise run cannot perturb the modules inside a compiled graph.
    if settings.noise_seed or settings.eager:
        after_import("torch._dynamo", lambda _: torch.compiler.set_stance("force_eager"))
    else:
        after_import("torch._dynamo", lambda dynamo: _follow_regions(dynamo.output_graph, settings))


def has_compiled() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo is not None and dynamo.counters["stats"]["unique_graphs"] > 0
