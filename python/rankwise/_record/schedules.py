"""The numbers that a schedule sets in an optimizer's groups. In a replay the reference takes the ranks'."""

import math
from typing import Any

from rankwise._record.trace import Trace

Group = dict[str, Any]


def rates_of(groups: list[Group]) -> list[float]:
    return [float(group.get("lr") or 0.0) for group in groups]


def hyperparameters_of(groups: list[Group]) -> list[dict[str, float]]:
    """OneCycleLR also sets the momentum or Adam's first beta, and some programs schedule their weight decay."""
    found = [{key: group.get(key) for key in ("momentum", "weight_decay")} for group in groups]
    for numbers, group in zip(found, groups, strict=True):
        numbers["betas"] = group["betas"][0] if isinstance(group.get("betas"), tuple | list) else None
    return [
        {key: value for key, value in each.items() if isinstance(value, float) and math.isfinite(value)}
        for each in found
    ]


def take_from_ranks(trace: Trace, groups: list[Group], call: int) -> list[Group]:
    """For the `call`-th step() of the program. Returns the groups' own values, to be put back after it."""
    rates, others = (trace.replay.get(key, [])[call : call + 1] for key in ("learning_rates", "hyperparameters"))
    if (
        not rates
        or len(rates[0]) != len(groups)
        or (rates[0], others[0]) == (rates_of(groups), hyperparameters_of(groups))
    ):
        return []
    trace.note_fact("learning_rate", f"at step {trace.step}, {rates[0][0]:g} in place of {rates_of(groups)[0]:g}")
    own = []
    for group, rate, numbers in zip(groups, rates[0], others[0] or [{}] * len(groups), strict=True):
        taken = {
            key: (value, *group[key][1:]) if key == "betas" else value for key, value in numbers.items() if key in group
        }
        own.append({key: group.get(key, 0.0) for key in ("lr", *taken)})
        group.update(taken, lr=rate)
    return own
