"""Model calls that come before the weights are final, as for a summary that is printed before DDP broadcasts them."""

import itertools
import sys
import traceback
import weakref

from torch import Tensor, nn

from rankwise._linked import _recorder
from rankwise._record import models
from rankwise._record.sources import constructs_module
from rankwise._record.tensors import local_data
from rankwise._record.trace import Trace, unobserved

# Until the first backward pass, this many weights of each model are watched, by this many elements.
WEIGHTS = 16
ELEMENTS = 64
MOST_CALLS = 32


def _sample(weight: Tensor) -> bytes:
    if nn.parameter.is_lazy(weight) or (data := local_data(weight)) is None:
        return b""
    with unobserved():
        return _recorder.bytes_of(data.flatten()[:ELEMENTS])


def is_part_of_building(has_trained: bool) -> bool:
    """Whether a module is being called to compute a parametrized weight, or by a constructor, as to find a shape."""
    return any(
        frame.f_globals.get("__name__") == "torch.nn.utils.parametrize"
        or (not has_trained and constructs_module(frame))
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


class EarlyCalls:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._calls = 0
        self._models: set[int] = set()
        self._samples: list[tuple[weakref.ref[Tensor], bytes]] = []
        self._is_watching = trace.settings.feeds_rules and not trace.settings.delays_streams

    def skips(self, module: nn.Module) -> bool:
        """Called before each outermost model call. Returns whether it is to go unrecorded."""
        self._calls += 1
        if self._calls <= self._trace.settings.skipped_calls:
            return True
        if self._is_watching and self._trace.iteration == 0 and self._calls <= MOST_CALLS:
            self._watch(module)
        return False

    def _watch(self, module: nn.Module) -> None:
        for reference, before in self._samples:
            now = b"" if (weight := reference()) is None else _sample(weight)
            if len(now) == len(before) and now != before:
                self._trace.note_fact("early_calls", str(self._calls - 1))
                self.end()
                return
        # The module that is called may be a throwaway copy of the one whose weights will be overwritten.
        for model in [] if id(module) in self._models else [module, *models.roots()]:
            if id(model) not in self._models:
                self._models.add(id(model))
                weights = itertools.islice(model.parameters(), WEIGHTS)
                self._samples += [(weakref.ref(each), _sample(each)) for each in weights]

    def end(self) -> None:
        self._is_watching = False
        self._samples.clear()
