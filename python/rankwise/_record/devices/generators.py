"""An accelerator's random state, on a CPU whose one generator makes all the draws.

Saving and restoring the state act on that generator, so that recomputation repeats its draws. Seeding must not: a
program may give its GPUs different seeds and rely on the CPU's being the same. The seed only shows in a state that is
read before the next draw, which is how Megatron's tracker makes the states that it later switches between.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

# The last seed, and the state of the CPU's generator when it was given.
_seeded: tuple[int, Tensor] | None = None


def manual_seed(seed: int) -> None:
    global _seeded
    _seeded = int(seed), torch.get_rng_state()


def initial_seed(device: Any = None) -> int:
    return torch.initial_seed() if _seeded is None else _seeded[0]


def get_rng_state(device: Any = None) -> Tensor:
    state = torch.get_rng_state()
    if _seeded is not None and torch.equal(state, _seeded[1]):
        return torch.Generator().manual_seed(_seeded[0]).get_state()
    return state


def set_rng_state(new_state: Tensor, device: Any = None) -> None:
    global _seeded
    # A checkpoint from a real GPU holds a state of another size, which means nothing to this generator.
    if new_state.shape == torch.get_rng_state().shape:
        _seeded = None
        torch.set_rng_state(new_state)


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for state in new_states:
        set_rng_state(state)


class DefaultGenerator:
    """An item of `torch.cuda.default_generators`."""

    get_state = staticmethod(get_rng_state)
    set_state = staticmethod(set_rng_state)
    manual_seed = staticmethod(manual_seed)
    initial_seed = staticmethod(initial_seed)
