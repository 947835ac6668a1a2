"""The generators of Python and NumPy. Their draws cannot be replayed, only detected."""

import random
import sys
from typing import Any

# A Mersenne Twister is at this position when it has just been seeded.
_SEEDED = 624
_MAX_GENERATORS = 16

# NumPy's Generators, each with the state that it was made with.
_generators: list[tuple[Any, str]] = []


def follow(generator: Any) -> Any:
    _generators.append((generator, repr(generator.bit_generator.state)))
    del _generators[:-_MAX_GENERATORS]
    return generator


def states() -> list[tuple[int, ...]]:
    """The state of each generator that has been drawn from since it was seeded, in short."""
    words = random.getstate()[1]
    found = [(words[0], words[-1])]
    if (numpy := sys.modules.get("numpy.random")) is not None:
        state = numpy.get_state(legacy=False)["state"]
        found += [(int(state["key"][0]), state["pos"])] if "key" in state else []
    drawn: list[tuple[int, ...]] = [state for state in found if state[1] != _SEEDED]
    now = ((repr(generator.bit_generator.state), first) for generator, first in _generators)
    return drawn + [tuple(text.encode()) for text, first in now if text != first]


class Watch:
    def __init__(self) -> None:
        self._states = states()

    def advanced(self) -> int | None:
        """A digest of the generators that have been drawn from since the previous call, if any have."""
        before, self._states = self._states, states()
        changed = tuple(state for state in self._states if state not in before)
        return hash(changed) if changed else None
