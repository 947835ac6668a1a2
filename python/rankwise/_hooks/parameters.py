"""Record the program's models: their initial values, gradients and updates."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from rankwise._hooks import models, randomness
from rankwise._hooks.models import Parameter
from rankwise._hooks.tensors import PRECISIONS, Fields
from rankwise._hooks.trace import Trace
from rankwise._linked import _recorder


def _coarser(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    return max(first, second, key=lambda dtype: torch.finfo(dtype).eps)


class Parameters:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._roots: list[nn.Module] = []
        self._names: dict[int, tuple[nn.Module, int, str]] = {}
        self._loose: dict[int, Parameter] = {}
        self._begun: set[tuple[int, str]] = set()
        self._module_precision: dict[int, torch.dtype] = {}
        self._model_precision: dict[int, torch.dtype] = {}

    def name_of(self, module: nn.Module) -> tuple[int, str] | None:
        found = self._names.get(id(module))
        return found and found[1:]

    def adopt(self, module: nn.Module) -> tuple[int, str]:
        """The model and name of `module`. A model seen for the first time has its initial values recorded."""
        if id(module) not in self._names:
            root = models.outermost(module)
            members = list(models.walk(root))
            # A model that was called bare may be wrapped later.
            known = [name[0] for prefix, member in members if not prefix and (name := self.name_of(member))]
            model = known[0] if known else len(self._roots)
            if not known:
                self._roots.append(root)
                self._trace.event("model", id=model, type=models.type_of(root))
                randomness.models_are_built(self._trace)
            if any(models.is_data_parallel(member) for prefix, member in members if not prefix):
                self._trace.notice("data_parallel")
            for prefix, member in members:
                self._names.setdefault(id(member), (member, model, prefix))
            self.record_initial(models.parameters_of(model, root))
        return self._names[id(module)][1:]

    def all(self) -> list[Parameter]:
        found = {
            (id(parameter.holder), parameter.name if parameter.part else ""): parameter
            for model, root in reversed(list(enumerate(self._roots)))
            for parameter in models.parameters_of(model, root)
        }
        return [*found.values(), *self._loose.values()]

    def adopt_tensors(self, tensors: list[Tensor]) -> list[Parameter]:
        """Like `all`, once every one of an optimizer's `tensors` that has a gradient is among them."""
        parameters = self.all()
        unknown = {id(tensor) for tensor in tensors if tensor.grad is not None} - {id(p.holder) for p in parameters}
        if not unknown:
            return parameters
        for owner in models.owners(unknown):
            self.adopt(owner)
        unknown -= {id(parameter.holder) for parameter in self.all()}
        for tensor in tensors:
            if id(tensor) in unknown:
                self._loose[id(tensor)] = Parameter(-1, f"optimizer.{len(self._loose)}", tensor)
        return self.all()

    def computed_in(self, module: nn.Module, model: int, dtype: torch.dtype) -> None:
        """Under mixed precision a float32 gradient is only as exact as the module that it came from."""
        for table, key in ((self._module_precision, id(module)), (self._model_precision, model)):
            table[key] = _coarser(table.get(key, dtype), dtype)

    def _precision(self, parameter: Parameter, data: Tensor) -> str:
        of_model = self._model_precision.get(parameter.model, data.dtype)
        return PRECISIONS.get(self._module_precision.get(id(parameter.owner), of_model), "F64")

    def _wanted(self, parameters: Iterable[Parameter]) -> list[Parameter]:
        return [p for p in parameters if any(map(self._trace.wants, (p.name, *p.aliases)))]

    def record_initial(self, parameters: Iterable[Parameter]) -> None:
        trace = self._trace
        new = [p for p in self._wanted(parameters) if (p.model, p.name) not in self._begun]
        readable = [(p, found) for p in new if (found := p.read(p.holder))]
        per_step = sum(2 * data.nbytes for p, (data, _) in readable if p.holder.requires_grad)
        trace.require_space(sum(data.nbytes for _, (data, _) in readable) + per_step * trace.settings.steps)
        for p, (data, placement) in readable:
            self._begun.add((p.model, p.name))
            key = f"initial/{p.model}/{p.name}"
            if file := trace.settings.replay.get("weights", {}).get(f"{trace.rank}/{key}"):
                data.copy_(_recorder.load_tensor(file))
            trace.tensor(key, data, placement, role="initial", model=p.model, name=p.name, aliases=p.aliases)

    def record_gradients(self, parameters: Iterable[Parameter], held: set[int]) -> None:
        trace = self._trace
        for p in self._wanted(parameters):
            key = f"{trace.round}/gradient/{p.model}/{p.name}"
            fields: Fields = {"role": "gradient", "model": p.model, "name": p.name, "held": id(p.holder) in held}
            if found := p.read(p.holder.grad):
                if trace.settings.noise_seed:
                    trace.perturb(found[0], self._precision(p, found[0]), key)
                trace.tensor(key, *found, **fields)
            elif p.holder.grad is None and p.holder.requires_grad:
                trace.event("tensor", key=key, **fields)

    def record_updates(self, parameters: Iterable[Parameter], held: set[int]) -> bool:
        """Returns whether any differs from what this round has recorded for it."""
        trace, changed = self._trace, False
        for p in self._wanted(parameters):
            if found := p.read(p.holder):
                key = f"{trace.round}/updated/{p.model}/{p.name}"
                changed |= trace.tensor(
                    key, *found, role="updated", model=p.model, name=p.name, held=id(p.holder) in held
                )
        return changed
