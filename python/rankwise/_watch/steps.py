"""Log an optimizer's tensors as it is about to step, with a share of the other tensors that last."""

import weakref
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from rankwise._linked import _recorder
from rankwise._record import models, schedules
from rankwise._record.layout import Parameter
from rankwise._record.param_groups import tensors_of
from rankwise._record.state import has_own_statistics
from rankwise._record.tensors import local_data
from rankwise._record.trace import rank_and_world
from rankwise._watch.passes import can_read, key_of, read_gradient
from rankwise._watch.wrappers import UNDECLARED, Declarations

# Beyond this many elements, the optimizer's state and untrained tensors are each read only in every few steps.
ELEMENTS_READ_ALWAYS = 1 << 22
STEPS_BETWEEN_READS = 32


@dataclass
class Listing:
    """Where an optimizer's tensors are in the program's models."""

    held: list[int]
    name: str
    roots: list["weakref.ref[nn.Module]"] = field(default_factory=list)
    parameters: list[Parameter] = field(default_factory=list)  # Their `model` is a place in `roots`, or -1.


def _is_due(name: str, step: int, is_small: bool) -> bool:
    return is_small or (zlib.crc32(name.encode(errors="replace")) + step) % STEPS_BETWEEN_READS == 0


class Steps:
    def __init__(self) -> None:
        self._listings: weakref.WeakKeyDictionary[Optimizer, Listing] = weakref.WeakKeyDictionary()
        # By an optimizer's first tensor, so that one which replaces another goes on counting its steps.
        self._numbers = WeakIdKeyDictionary()
        self._optimizers: Counter[str] = Counter()
        self._steps: Counter[str] = Counter()
        self._trained: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.last = -1

    def add_group(self, optimizer: Optimizer) -> None:
        self._trained.update({id(tensor): tensor for tensor in optimizer.param_groups[-1]["params"]})

    def _list(self, optimizer: Optimizer) -> Listing:
        tensors = {id(tensor): tensor for tensor in tensors_of(optimizer)}
        if (known := self._listings.get(optimizer)) is not None and known.held == list(tensors):
            return known
        listing, unnamed = Listing(list(tensors), ""), dict(tensors)
        for root in models.roots():
            if found := [
                p for p in models.parameters_of(len(listing.roots), models.walk(root)) if id(p.holder) in unnamed
            ]:
                listing.parameters += found
                listing.roots.append(weakref.ref(root))
                unnamed = {key: unnamed[key] for key in unnamed.keys() - {id(p.holder) for p in found}}
        others = (tensor for key, tensor in tensors.items() if key in unnamed)
        listing.parameters += [Parameter(-1, f"optimizer.{i}", tensor) for i, tensor in enumerate(others)]
        names = " ".join(p.name for p in listing.parameters)
        kind = f"{zlib.crc32(names.encode(errors='replace')):x}"
        numbers = self._numbers.setdefault(next(iter(tensors.values()), optimizer), {})
        if kind not in numbers:
            self._optimizers[kind] += 1
            numbers[kind] = f"{kind} {self._optimizers[kind]}"
        listing.name, self._listings[optimizer] = numbers[kind], listing
        return listing

    def record(
        self, recorder: _recorder.StepRecorder, optimizer: Optimizer, unsynchronised: set[int], is_first: bool
    ) -> None:
        """`is_first` says that no other optimizer has stepped since the last backward pass."""
        listing = self._list(optimizer)
        roots = {place: root for place, each in enumerate(listing.roots) if (root := each()) is not None}
        declarations = {place: Declarations(root, unsynchronised) for place, root in roots.items()}
        found = [(p, values) for p in listing.parameters if (values := models.read_parameter(p, p.holder))]
        if not found or not can_read(found[0][1][0]):
            return
        step = self._steps[listing.name]
        is_small = sum(p.holder.numel() for p, _ in found) <= ELEMENTS_READ_ALWAYS
        names: Counter[str] = Counter()  # Two models may have the same names.
        for p, values in found:
            names[p.name] += 1
            name = p.name if names[p.name] == 1 else f"{p.name} ({names[p.name]})"
            recorder.add_tensor(
                key_of(p), name, *values, declarations[p.model].of(p) if p.model in roots else UNDECLARED
            )
            if gradient := read_gradient(p, p.holder):
                recorder.add_gradient(*gradient)
            state = optimizer.state.get(p.holder) if _is_due(name, step, is_small) else None
            for slot, value in state.items() if isinstance(state, dict) else ():
                if isinstance(value, Tensor) and not value.is_sparse and (data := local_data(value)) is not None:
                    recorder.add_state(str(slot), data)
        if is_first:
            self._record_untrained(recorder, step)
        name = listing.name
        if any(each.has_uneven_inputs for each in declarations.values()):
            name += f" on rank {rank_and_world()[0]}"
        recorder.end_step(name, step, schedules.rates_of(optimizer.param_groups), "")
        self._steps[listing.name], self.last = step + 1, step

    def _untrained(self, root: nn.Module) -> Iterator[Parameter]:
        members = list(models.walk(root))
        yield from (p for p in models.parameters_of(0, members) if id(p.holder) not in self._trained)
        for prefix, member in members:
            for key, buffer in () if has_own_statistics(member) else member._buffers.items():
                # Counts agree by chance.
                if buffer is not None and buffer.is_floating_point() and buffer.numel() > 1:
                    yield Parameter(0, f"{prefix}.{key}".lstrip("."), buffer)

    def _record_untrained(self, recorder: _recorder.StepRecorder, step: int) -> None:
        labels: Counter[str] = Counter()
        for root in models.roots():
            if not (found := list(self._untrained(root))):
                continue
            label = models.label_of(root)
            labels[label] += 1
            declarations = Declarations(root, set())
            is_small = sum(p.holder.numel() for p in found) <= ELEMENTS_READ_ALWAYS
            for p in found:
                name = f"{p.name} of {label}" + f" ({labels[label]})" * (labels[label] > 1)
                if _is_due(name, step, is_small) and (values := models.read_parameter(p, p.holder)):
                    is_frozen = p.owner is not None and not p.is_trained
                    recorder.add_tensor("", name, *values, declarations.of(p) if is_frozen else UNDECLARED)
