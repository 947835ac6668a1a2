"""Where a rank's values lie in a whole tensor. Adapters produce these descriptions."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor


class Placement(NamedTuple):
    """The fields of `Placement` in src/check/trace/events.hpp, in its order."""

    whole: list[int]
    held: list[list[tuple[int, int]]]
    flat: bool = False
    summed_over: tuple[int, ...] = ()
    weight: float = 1.0


@dataclass
class Parameter:
    model: int
    name: str
    holder: Tensor  # What an optimizer holds: the parameter, or the flat parameter that it is part of.
    owner: int | None = None  # The id of the module that has the parameter.
    aliases: list[str] = field(default_factory=list)
    span: slice | None = None  # The parameter's part of a flat holder.
    placement: Placement | None = None  # Where that part lies in the whole parameter.
