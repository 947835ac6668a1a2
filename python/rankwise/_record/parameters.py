"""Record the program's models: their initial values, gradients and updates. No model is kept alive."""

import os
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rankwise._linked import _recorder
from rankwise._record import models, randomness
from rankwise._record.models import Parameter
from rankwise._record.tensors import PRECISIONS, Fields, local_data, why_unreadable
from rankwise._record.trace import Trace


def _coarser(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    return max(first, second, key=lambda dtype: torch.finfo(dtype).eps)


@dataclass
class Member:
    module: "weakref.ref[nn.Module]"
    model: int
    name: str


class Parameters:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._process = os.getpid()
        self._members: list[list[Member]] = []  # By model, the outermost first.
        self._names: dict[int, Member] = {}
        self._models_by_tensor: dict[int, set[int]] = {}
        self._called: set[int] = set()
        self._loose: weakref.WeakKeyDictionary[object, dict[int, str]] = weakref.WeakKeyDictionary()
        self._loose_count = 0
        self._begun: set[tuple[int, str]] = set()
        self._frozen: set[tuple[int, str]] = set()
        self._module_precision: dict[int | None, torch.dtype] = {}
        self._model_precision: dict[int | None, torch.dtype] = {}
        self.exist = False
        self.on_model_freed: Callable[[int], None] = lambda _: None

    def name_of(self, module: nn.Module) -> tuple[int, str] | None:
        found = self._names.get(id(module))
        return (found.model, found.name) if found is not None and found.module() is module else None

    def adopt(self, module: nn.Module) -> tuple[int, str]:
        """The model and name of `module`. A model seen for the first time has its initial values recorded."""
        if self.name_of(module) is None:
            self._adopt_root(models.outermost(module))
        found = self._names[id(module)]
        self._called.add(found.model)
        return found.model, found.name

    def _adopt_root(self, root: nn.Module) -> None:
        members = list(models.walk(root))
        wrappers = [member for prefix, member in members if not prefix]
        # A model that was called bare may be wrapped later.
        known = [name[0] for member in wrappers if (name := self.name_of(member))]
        model = known[0] if known else len(self._members)
        if not known:
            self._members.append([])
            self._trace.event("model", id=model, type=models.type_of(root))
            randomness.models_are_built(self._trace)
            weakref.finalize(wrappers[-1], self._freed, model).atexit = False  # type: ignore[misc]
        if any(map(models.is_data_parallel, wrappers)):
            self._trace.notice("data_parallel")
        self._members[model] = [Member(weakref.ref(member), model, prefix) for prefix, member in members]
        for entry, (_, member) in zip(self._members[model], members, strict=True):
            if self.name_of(member) is None:
                self._names[id(member)] = entry
        self.record_initial(self.of_model(model))

    def _freed(self, model: int) -> None:
        if os.getpid() == self._process:
            self.on_model_freed(model)

    def of_model(self, model: int) -> list[Parameter]:
        """Read afresh each time, since sharding wrappers swap the objects. Parts may outlive the model."""
        alive = [(member.name, module) for member in self._members[model] if (module := member.module()) is not None]
        members = models.walk(alive[0][1]) if alive and not alive[0][0] else alive
        # A part that an earlier model has too keeps the name that it has there.
        found = models.parameters_of(model, (m for m in members if (self.name_of(m[1]) or (model,))[0] == model))
        for parameter in found:
            self._models_by_tensor.setdefault(id(parameter.holder), set()).add(model)
        self.exist |= bool(found)
        return found

    def all(self) -> list[Parameter]:
        return [parameter for model in range(len(self._members)) for parameter in self.of_model(model)]

    def take_called_models(self) -> set[int]:
        called, self._called = self._called, set()
        return called

    def models_holding(self, tensors: list[Tensor]) -> set[int]:
        """As of when each was last read."""
        return {model for tensor in tensors for model in self._models_by_tensor.get(id(tensor), ())}

    def is_in_no_model(self, tensor: Tensor) -> bool:
        return not isinstance(tensor, nn.Parameter) or not (
            self.models_holding([tensor]) or models.owners({id(tensor)})
        )

    def adopt_owners(self, tensors: list[Tensor]) -> list[int]:
        """The models that have any of `tensors`, whether or not they have been called."""
        unnamed = set(map(id, tensors)).difference(*self._loose.values())
        return sorted({self.adopt(owner)[0] for owner in (models.owners(unnamed) if unnamed else [])})

    def loose(self, tensor: Tensor, optimizer: object) -> Parameter:
        """A tensor that only an optimizer holds, such as a master weight."""
        names = self._loose.setdefault(optimizer, {})
        if id(tensor) not in names:
            names[id(tensor)] = f"optimizer.{self._loose_count}"
            self._loose_count += 1
            self.exist = True
        return Parameter(-1, names[id(tensor)], tensor)

    def computed_in(self, module: nn.Module, model: int, dtype: torch.dtype) -> None:
        """Under mixed precision a float32 gradient is only as exact as the module that it came from."""
        for table, key in ((self._module_precision, id(module)), (self._model_precision, model)):
            table[key] = _coarser(table.get(key, dtype), dtype)

    def _precision(self, parameter: Parameter, data: Tensor) -> str:
        of_model = self._model_precision.get(parameter.model, data.dtype)
        return PRECISIONS.get(self._module_precision.get(parameter.owner, of_model), "F64")

    def _wanted(self, parameters: Iterable[Parameter]) -> list[Parameter]:
        return [p for p in parameters if any(map(self._trace.wants, (p.name, *p.aliases)))]

    def _read(self, parameter: Parameter, tensor: Tensor | None) -> tuple[Tensor, Fields | None] | None:
        found = parameter.read(tensor)
        if found is None and tensor is not None and (why := why_unreadable(tensor)):
            self._trace.unchecked(parameter.name, why, trained=parameter.holder.requires_grad)
        return found

    def record_initial(self, parameters: Iterable[Parameter]) -> None:
        trace = self._trace
        new = [p for p in self._wanted(parameters) if (p.model, p.name) not in self._begun]
        if not (readable := [(p, found) for p in new if (found := self._read(p, p.holder))]):
            return
        per_step = sum(2 * data.nbytes for p, (data, _) in readable if p.holder.requires_grad)
        steps = 0 if trace.settings.scouting else trace.settings.steps
        trace.require_space(sum(data.nbytes for _, (data, _) in readable) + per_step * steps)
        for p, (data, placement) in readable:
            self._begun.add((p.model, p.name))
            key = f"initial/{p.model}/{p.name}"
            if file := trace.settings.replay.get("weights", {}).get(f"{trace.rank}/{key}"):
                data.copy_(_recorder.load_tensor(file))
            trace.tensor(key, data, placement, role="initial", model=p.model, name=p.name, aliases=p.aliases)

    def _record_gradient(self, p: Parameter, key: str, data: Tensor, scale: Tensor | None, **fields: object) -> None:
        if self._trace.settings.noise_seed:
            self._trace.perturb(data, self._precision(p, data), key)
        self._trace.tensor(key, data if scale is None else data / scale.to(data.device), **fields)  # type: ignore[arg-type]

    def record_gradients(self, parameters: Iterable[Parameter], held: bool, scale: Tensor | None = None) -> None:
        """`scale` is a loss scale that they still carry."""
        trace = self._trace
        for p in self._wanted(parameters):
            key, gradient = f"{trace.round}/gradient/{p.model}/{p.name}", p.holder.grad
            fields: Fields = {"role": "gradient", "model": p.model, "name": p.name, "held": held}
            if found := self._read(p, gradient):
                data, fields["placement"] = found
                if (earlier := _recorder.unclipped(data)) is not None and not torch.equal(earlier, data.cpu()):
                    self._record_gradient(p, f"{trace.round}/unclipped/{p.model}/{p.name}", earlier, scale, **fields)
                self._record_gradient(p, key, data, scale, **fields)
            elif gradient is None and p.holder.requires_grad and local_data(p.holder) is not None:
                trace.event("tensor", key=key, **fields)

    def record_frozen(self, parameters: Iterable[Parameter]) -> None:
        """An optimizer holds these, so the program may unfreeze them later. Each is logged once, with no gradient."""
        for p in self._wanted(parameters):
            if (p.model, p.name) not in self._frozen:
                self._frozen.add((p.model, p.name))
                key = f"{self._trace.round}/frozen/{p.model}/{p.name}"
                self._trace.event("tensor", key=key, role="gradient", model=p.model, name=p.name, held=True)

    def record_updates(self, parameters: Iterable[Parameter], held: bool) -> bool:
        """Returns whether any differs from what this round has recorded for it."""
        trace, changed = self._trace, False
        for p in self._wanted(parameters):
            if found := p.read(p.holder):
                key = f"{trace.round}/updated/{p.model}/{p.name}"
                changed |= trace.tensor(key, *found, role="updated", model=p.model, name=p.name, held=held)
        return changed
