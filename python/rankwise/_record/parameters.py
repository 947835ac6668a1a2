"""Record the program's models: their initial values, gradients and updates. No model is kept alive."""

import os
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rankwise._linked import _recorder
from rankwise._linked._recorder import LocalTensor
from rankwise._record import adapters, models, randomness, shadows, unwritten
from rankwise._record.layout import Parameter, Placement
from rankwise._record.tensors import PRECISIONS, gradient_of, local_data, why_unreadable
from rankwise._record.trace import Trace, unobserved

# The search for a tensor's variable is slow, and master weights, which have none, are many.
MAX_LABELLED = 16


def has_own_hook(hooks: Iterable[object]) -> bool:
    """Whether any hook is the program's or a framework's. PyTorch's own never clip."""
    return not all(str(getattr(hook, "__module__", "")).startswith("torch.") for hook in hooks)


def _load(file: str, parameter: Parameter, data: Tensor, copies: Iterable[Tensor] = ()) -> None:
    """Unseen by autograd, whose graph may still hold the weight."""
    with unobserved():
        data.data.copy_(_recorder.load_tensor(file))
        for copy in copies:
            copy.data.copy_(data)
        if parameter.copy is not None:
            parameter.copy.data.copy_(data.flatten())


@dataclass(frozen=True)
class LossScale:
    pending: Tensor | float | None = None  # The factor that the gradients still carry.
    removed_by_clipping: float = 1.0  # The factor that was divided out in one product with the clipping factor.

    def removed(self, gradient: Tensor, unclipped: bool) -> Tensor:
        if unclipped and self.removed_by_clipping != 1:
            gradient = gradient / self.removed_by_clipping
        if self.pending is None:
            return gradient
        return gradient / (self.pending.to(gradient.device) if isinstance(self.pending, Tensor) else self.pending)


UNSCALED = LossScale()


@dataclass
class Member:
    """A module of a model, under one of its names."""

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
        self._waiting: set[int] = set()  # The models that were met before recording began.
        self._optimizer_only: weakref.WeakKeyDictionary[object, dict[int, str]] = weakref.WeakKeyDictionary()
        self._optimizer_only_count = 0
        self._has_initial: set[tuple[int, str]] = set()
        self._module_precision: dict[int | None, torch.dtype] = {}
        self._model_precision: dict[int | None, torch.dtype] = {}
        self.exist = False
        self.on_model_freed: Callable[[int], None] = lambda _: None

    def name_of(self, module: nn.Module) -> tuple[int, str] | None:
        found = self._names.get(id(module))
        return (found.model, found.name) if found is not None and found.module() is module else None

    def register(self, module: nn.Module) -> tuple[int, str]:
        """The model and name of `module`. A model seen for the first time has its initial values recorded."""
        if self.name_of(module) is None:
            self._register_root(models.outermost(module))
        found = self._names[id(module)]
        self._called.add(found.model)
        if found.model in self._waiting and not self._trace.is_waiting:
            self._waiting.remove(found.model)
            self.record_initial(self.of_model(found.model))
        return found.model, found.name

    def _register_root(self, root: nn.Module) -> None:
        members = list(models.walk(root))
        wrappers = [member for prefix, member in members if not prefix]
        # A model that was called unwrapped may be wrapped later.
        known = [name[0] for member in wrappers if (name := self.name_of(member))]
        model = known[0] if known else len(self._members)
        if not known:
            self._members.append([])
            self._trace.record_model(model, models.type_of(root))
            randomness.note_seed(self._trace)
            weakref.finalize(wrappers[-1], self._freed, model).atexit = False  # type: ignore[misc]
        if models.is_data_parallel(members):
            self._trace.note_fact("data_parallel")
        if any(has_own_hook(read(wrapper)) for wrapper in wrappers for read in adapters.GRADIENT_HOOK_READERS):
            self._trace.note_fact("custom_gradients")
        for ranks in filter(None, (read(root) for read in adapters.INPUT_GROUP_READERS)):
            self._trace.note_fact("input_group", ",".join(map(str, sorted(ranks))))
        self._members[model] = [Member(weakref.ref(member), model, prefix) for prefix, member in members]
        for entry, (_, member) in zip(self._members[model], members, strict=True):
            if self.name_of(member) is None:
                self._names[id(member)] = entry
        parameters = self.of_model(model)
        self.record_initial(parameters)
        self._waiting |= {model} if self._trace.is_waiting else set()
        if self._trace.settings.feeds_rules and not known:
            buffers = [
                (f"{name}.{key}".lstrip("."), b) for name, m in members for key, b in m.named_buffers(recurse=False)
            ]
            weights = [(p.name, found[0]) for p in parameters if (found := models.read_parameter(p, p.holder))]
            if names := unwritten.names_of_unwritten([*weights, *buffers]):
                self._trace.note_fact("uninitialised", "\n".join(names))

    def _freed(self, model: int) -> None:
        if os.getpid() == self._process:
            self.on_model_freed(model)

    def of_model(self, model: int) -> list[Parameter]:
        """The model's parameters, listed anew since sharding wrappers replace them. Submodules may outlive a model."""
        alive = [(member.name, module) for member in self._members[model] if (module := member.module()) is not None]
        members = models.walk(alive[0][1]) if alive and not alive[0][0] else alive
        # A submodule that an earlier model shares keeps the name that it has there.
        found = models.parameters_of(model, (m for m in members if (self.name_of(m[1]) or (model,))[0] == model))
        for parameter in found:
            self._models_by_tensor.setdefault(id(parameter.holder), set()).add(model)
        self.exist |= bool(found)
        return found

    def modules_of(self, model: int) -> list[nn.Module]:
        return [module for member in self._members[model] if (module := member.module()) is not None]

    def all(self) -> list[Parameter]:
        return [parameter for model in range(len(self._members)) for parameter in self.of_model(model)]

    def take_called_models(self) -> set[int]:
        called, self._called = self._called, set()
        return called

    def models_holding(self, tensors: list[Tensor]) -> set[int]:
        """The models that had any of `tensors` when their parameters were listed."""
        return {model for tensor in tensors for model in self._models_by_tensor.get(id(tensor), ())}

    def is_in_no_model(self, tensor: Tensor) -> bool:
        return not (isinstance(tensor, nn.Parameter) and (self.models_holding([tensor]) or models.owners({id(tensor)})))

    def register_owners(self, tensors: list[Tensor]) -> list[int]:
        """The models that have any of `tensors`, whether or not they have been called."""
        unnamed = set(map(id, tensors)).difference(*self._optimizer_only.values())
        return sorted({self.register(owner)[0] for owner in (models.owners(unnamed) if unnamed else [])})

    def optimizer_only(self, tensor: Tensor, optimizer: object) -> Parameter:
        """A tensor that only an optimizer holds, such as a master weight."""
        names = self._optimizer_only.setdefault(optimizer, {})
        if id(tensor) not in names:
            names[id(tensor)] = f"optimizer.{self._optimizer_only_count}"
            if self._optimizer_only_count < MAX_LABELLED and (label := shadows.label_of(tensor)):
                self._trace.note_fact(f"variable of {names[id(tensor)]}", label)
            self._optimizer_only_count += 1
            self.exist = True
        return Parameter(-1, names[id(tensor)], tensor)

    def note_precision(self, module: nn.Module, model: int, dtype: torch.dtype) -> None:
        """Under mixed precision a float32 gradient is only as exact as the module that it came from."""
        for table, key in ((self._module_precision, id(module)), (self._model_precision, model)):
            table[key] = max(table.get(key, dtype), dtype, key=lambda each: torch.finfo(each).eps)

    def _precision(self, parameter: Parameter, data: Tensor) -> str:
        of_model = self._model_precision.get(parameter.model, data.dtype)
        return PRECISIONS.get(self._module_precision.get(parameter.owner, of_model), "F64")

    def _selected(self, parameters: Iterable[Parameter]) -> list[Parameter]:
        return [p for p in parameters if self._trace.selects(p.name, p.aliases)]

    def _read(self, parameter: Parameter, tensor: Tensor | None) -> tuple[Tensor, Placement | None] | None:
        found = models.read_parameter(parameter, tensor)
        if found is None and tensor is not None and (reason := why_unreadable(tensor)):
            self._trace.note_unchecked(parameter.name, reason, parameter.is_trained)
        return found

    def record_initial(self, parameters: Iterable[Parameter]) -> None:
        trace = self._trace
        new = [p for p in self._selected(parameters) if (p.model, p.name) not in self._has_initial]
        if trace.is_waiting or not (readable := [(p, found) for p in new if (found := self._read(p, p.holder))]):
            return
        trace.expect_weights(
            [LocalTensor(*found) for p, found in readable if p.is_trained],
            [LocalTensor(*found) for p, found in readable if not p.is_trained],
        )
        files = trace.replay.get("weights", {})
        with unobserved():
            copies = shadows.copies_of(new) if files and trace.iteration == 0 else {}
        for p, (data, placement) in readable:
            self._has_initial.add((p.model, p.name))
            if file := files.get(trace.replay_key(p.model, p.name)):
                _load(file, p, data, copies.get(p.name, []))
            with unobserved():
                origin = _recorder.origin_of(data)
                trace.record_initial_weight(p.model, p.name, p.aliases, LocalTensor(data, placement), origin)

    def record_gradients(self, parameters: Iterable[Parameter], held: bool, scale: LossScale = UNSCALED) -> None:
        trace = self._trace

        def record(p: Parameter, data: Tensor, placement: Placement | None, unclipped: bool) -> None:
            if trace.is_noisy:
                trace.perturb(data, self._precision(p, data), trace.gradient_seed(p.model, p.name, unclipped, None))
            values = LocalTensor(scale.removed(data, unclipped), placement)
            with unobserved():
                trace.record_gradient(p.model, p.name, held, unclipped, values)

        for p in self._selected(parameters):
            gradient = gradient_of(p.holder)
            if found := self._read(p, gradient):
                data, placement = found
                hooks = (p.holder._backward_hooks or {}) | (p.holder._post_accumulate_grad_hooks or {})
                # PyTorch fixes the size of memory that it has shared with NumPy.
                if has_own_hook(hooks.values()) or not data.untyped_storage().resizable():
                    trace.note_fact("custom_gradients")
                earlier = _recorder.unclipped(data)
                if earlier is not None and not torch.equal(earlier / scale.removed_by_clipping, data.cpu()):
                    record(p, earlier, placement, unclipped=True)
                record(p, data, placement, unclipped=False)
            elif gradient is None and p.is_trained and local_data(p.holder) is not None:
                trace.record_gradient(p.model, p.name, held, False, None)

    def record_frozen(self, parameters: Iterable[Parameter]) -> None:
        """Log frozen parameters that an optimizer holds, since the program may unfreeze them later."""
        for p in self._selected(parameters):
            self._trace.record_frozen(p.model, p.name)

    def record_updates(self, parameters: Iterable[Parameter], held: bool) -> bool:
        """Returns whether any parameter differs from what this iteration has recorded for it."""
        changed = False
        self._trace.flush()
        for p in self._selected(parameters):
            if found := models.read_parameter(p, p.holder):
                with unobserved():
                    changed |= self._trace.record_state("updated", p.model, p.name, held, LocalTensor(*found))
        return self._trace.flush() or changed

    def restart(self, parameters: Iterable[Parameter]) -> None:
        """In a replay of many steps, take the ranks' updated weights, so that the two runs do not drift apart."""
        trace = self._trace
        files = trace.replay.get("restarts", {}).get(f"{trace.rank}/{trace.iteration}")
        for p in parameters if files else ():
            if (file := files.get(f"{p.model}/{p.name}")) and (found := models.read_parameter(p, p.holder)):
                _load(file, p, found[0])
                with unobserved():
                    trace.record_state("restarted", p.model, p.name, True, LocalTensor(*found))
