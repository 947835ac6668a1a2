"""Seed the generators that a program leaves unseeded, and notice draws from PyTorch's."""

import multiprocessing
import random
import re
import sys
from typing import Any

import torch

from rankwise._launch.imports import after_import
from rankwise._record.adapters.func import outside_transforms
from rankwise._record.devices import generators
from rankwise._record.other_generators import follow
from rankwise._record.trace import Trace, rank_and_world

# No program picks this seed by chance, so finding it later means that the program set none.
SEED = 0x52A9_0000


def _rank() -> int:
    """A spawned process has no rank yet, but multiprocessing numbers its name from 1."""
    rank, world = rank_and_world()
    number = re.search(r"-(\d+)$", multiprocessing.current_process().name)
    return int(number[1]) - 1 if world == 1 and number else rank


def _seed_numpy(module: Any, seed: int, is_inherited: bool) -> None:
    if not is_inherited:
        module.seed(seed)
    make, seeds = module.default_rng, random.Random(seed)
    module.default_rng = lambda seed=None: follow(make(seeds.getrandbits(64) if seed is None else seed))


def begin(trace: Trace, is_forked: bool) -> None:
    """A forked process goes on with its parent's generators of PyTorch and NumPy. Python seeds `random` anew."""
    seed = SEED + (0 if trace.settings.same_seed else _rank())
    if not is_forked:
        torch.manual_seed(seed)
    random.seed(seed)
    is_inherited = is_forked and "numpy.random" in sys.modules
    after_import("numpy.random", lambda module: _seed_numpy(module, seed, is_inherited))


def note_seed(trace: Trace) -> None:
    """Called once a model is built. Ranks that shared a seed for their weights go on with seeds of their own."""
    if 0 <= torch.initial_seed() - SEED < 1 << 16:
        trace.note_fact("unseeded")
        if trace.settings.same_seed and trace.rank > 0 and torch.initial_seed() == SEED:
            torch.manual_seed(SEED + trace.rank)
    trace.note_fact("seed", str(torch.initial_seed()))
    if generators.initial_seed() != torch.initial_seed():
        trace.note_fact("device_seed")


def generator_states() -> list[torch.Tensor]:
    """Of the CPU's default generator, and of the current accelerator's if that has been started."""
    device = torch.get_device_module(torch.accelerator.current_accelerator() or "cpu")
    has_state = getattr(device, "is_initialized", bool)() and hasattr(device, "get_rng_state")
    return [torch.get_rng_state(), *([device.get_rng_state()] if has_state else [])]


class DrawDetector:
    """Tells whether PyTorch's global generators have advanced since the previous call of `advanced`."""

    def __init__(self) -> None:
        self._states: list[torch.Tensor] = []

    def advanced(self) -> bool:
        with outside_transforms():
            before, self._states = self._states, generator_states()
            return not all(map(torch.equal, before, self._states))
