"""Remove the randomness that would make two correct runs differ: unseeded generators and dropout."""

import multiprocessing
import random
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from rankwise._launch.imports import after_import
from rankwise._record.adapters.func import outside_transforms
from rankwise._record.devices import generators
from rankwise._record.other_generators import follow
from rankwise._record.patching import never_compiled, replaces
from rankwise._record.trace import Trace, rank_and_world

# No program picks this seed by chance, so finding it later means that the program set none.
SEED = 0x52A9_0000
# The position and keyword of each function's dropout probability.
DROPOUTS = dict.fromkeys(
    ["dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"], (1, "p")
) | {"scaled_dot_product_attention": (4, "dropout_p"), "multi_head_attention_forward": (10, "dropout_p")}

_on_dropout: Callable[[], None] | None = None


def _rank() -> int:
    """A spawned process has no rank yet, but multiprocessing numbers its name from 1."""
    rank, world = rank_and_world()
    number = re.search(r"-(\d+)$", multiprocessing.current_process().name)
    return int(number[1]) - 1 if world == 1 and number else rank


def _seed_numpy(module: Any, seed: int) -> None:
    module.seed(seed)
    make, seeds = module.default_rng, random.Random(seed)
    module.default_rng = lambda seed=None: follow(make(seeds.getrandbits(64) if seed is None else seed))


def begin(trace: Trace) -> None:
    global _on_dropout
    _on_dropout = None if trace.settings.keep_dropout else lambda: trace.note_fact("dropout")
    seed = SEED + (0 if trace.settings.same_seed else _rank())
    torch.manual_seed(seed)
    random.seed(seed)
    after_import("numpy.random", lambda module: _seed_numpy(module, seed))


def note_seed(trace: Trace) -> None:
    """Called once a model is built. Ranks that shared a seed for their weights go on with seeds of their own."""
    if 0 <= torch.initial_seed() - SEED < 1 << 16:
        trace.note_fact("unseeded")
        if trace.settings.same_seed and trace.rank > 0 and torch.initial_seed() == SEED:
            torch.manual_seed(SEED + trace.rank)
    trace.note_fact("seed", str(torch.initial_seed()))
    if generators.initial_seed() != torch.initial_seed():
        trace.note_fact("device_seed")


@never_compiled
def _dropout_removed() -> None:
    if _on_dropout is not None:
        _on_dropout()


def _without_dropout(name: str, position: int, keyword: str) -> None:
    original = getattr(F, name)
    default = 0.5 if keyword == "p" else 0.0

    @replaces(F, name)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        probability = args[position] if len(args) > position else kwargs.get(keyword, default)
        # A probability outside [0, 1] is left for PyTorch to refuse.
        if _on_dropout is None or not isinstance(probability, int | float) or not 0 < probability <= 1:
            return original(*args, **kwargs)
        if not torch.compiler.is_compiling():
            _dropout_removed()
        if len(args) > position:
            return original(*args[:position], 0.0, *args[position + 1 :], **kwargs)
        return original(*args, **{**kwargs, keyword: 0.0})

    wrapper.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]


def install() -> None:
    for name, (position, keyword) in DROPOUTS.items():
        _without_dropout(name, position, keyword)
    update_weights = torch.nn.RNNBase._update_flat_weights

    # Recurrent layers pass their `dropout` attribute straight to the kernel. Each forward() begins with this method.
    @replaces(torch.nn.RNNBase, "_update_flat_weights")
    def without_dropout(self: torch.nn.RNNBase) -> None:
        if _on_dropout is not None and self.dropout:
            self.dropout = 0.0
            _dropout_removed()
        update_weights(self)


class DrawDetector:
    """Tells whether PyTorch's global generators have advanced since the previous call of `advanced`."""

    def __init__(self) -> None:
        self._states: list[torch.Tensor] = []

    def advanced(self) -> bool:
        with outside_transforms():
            before, self._states = self._states, [torch.get_rng_state()]
            device = torch.get_device_module(torch.accelerator.current_accelerator() or "cpu")
            if getattr(device, "is_initialized", bool)() and hasattr(device, "get_rng_state"):
                self._states.append(device.get_rng_state())
            return not all(map(torch.equal, before, self._states))
