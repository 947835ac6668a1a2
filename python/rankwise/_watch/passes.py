"""Log what a watched rank computes between two steps: its models' inputs and outputs, and its own gradients."""

import contextlib
import dataclasses
import functools
import itertools
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from rankwise._linked import _recorder, _watcher
from rankwise._record import models
from rankwise._record.adapters.dtensor import is_dtensor
from rankwise._record.layout import Parameter, Placement
from rankwise._record.own_gradients import gradient_sources
from rankwise._record.tensors import gradient_of, local_data, tensors_in

_NO_HOLDER = torch.empty(0, device="cpu")


def key_of(parameter: Parameter) -> str:
    """The same whichever tensor a sharding wrapper has put in the parameter's place."""
    return f"{parameter.owner or id(parameter.holder)} {parameter.name.rpartition('.')[2]}"


def can_read(data: Tensor) -> bool:
    return data.is_cpu or not _watcher.is_capturing(data)


def read_gradient(parameter: Parameter, holder: Tensor) -> tuple[Tensor, Placement | None] | None:
    """A sparse one would have to be made dense."""
    gradient = gradient_of(holder)
    found = None if gradient is None or gradient.layout != torch.strided else models.read_parameter(parameter, gradient)
    return found if found is not None and can_read(found[0]) else None


def _is_in_pipeline() -> bool:
    callers = itertools.islice(traceback.walk_stack(None), 12)
    return any(frame.f_globals.get("__name__", "").startswith("torch.distributed.pipelining") for frame, _ in callers)


def _values_of(tensor: Any) -> Tensor | None:
    """Other subclasses are left alone, since reading the result of a collective would wait for it."""
    plain = tensor._local_tensor if is_dtensor(tensor) else tensor
    data = local_data(plain) if type(plain) in (Tensor, nn.Parameter) and plain.layout == torch.strided else None
    return data if data is not None and can_read(data) else None


def _forget(names: dict[int, str], roots: MutableMapping[int, nn.Module], module: int) -> None:
    names.pop(module, None)
    roots.pop(module, None)


class Passes(threading.local):
    """Each thread has its own calls. The recorder is shared."""

    def __init__(self, recorder: Callable[[], _recorder.StepRecorder], attempt: Callable[..., None]) -> None:
        self._recorder, self._attempt = recorder, attempt
        self._names: dict[int, str] = {}  # By id, like the next, since a module need not be hashable.
        self._models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.depth = 0
        self.unsynchronised: set[int] = set()
        self._called: dict[int, weakref.ref[nn.Module]] = {}
        self._previous: dict[int, weakref.ref[nn.Module]] = {}
        # Those to which the last pass left a gradient, with their holders held weakly.
        self._reduced: list[tuple[str, Parameter, weakref.ref[Tensor]]] = []

    def _find(self, module: nn.Module) -> tuple[str, nn.Module]:
        """The module's name, and its model."""
        if (root := self._models.get(id(module))) is not None:
            return self._names[id(module)], root
        # A loss or an activation that is built on the spot is not worth a search of all modules.
        if not module._parameters and not module._modules:
            return type(module).__name__, module
        root = models.outermost(module)
        for name, member in reversed(list(models.walk(root))):
            if id(member) not in self._names:
                weakref.finalize(member, _forget, self._names, self._models, id(member))
            self._names[id(member)], self._models[id(member)] = name or models.type_of(member), root
        return self._names[id(module)], root

    def before_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        inner = module._modules.get("_orig_mod", module)  # No call is seen inside a compiled module.
        if isinstance(inner, nn.parallel.DistributedDataParallel) and torch.is_grad_enabled():
            is_left_out = not inner.require_backward_grad_sync
            (self.unsynchronised.add if is_left_out else self.unsynchronised.discard)(id(inner))
        if self.depth == 0 and (module._parameters or module._modules):
            name, root = self._find(module)
            if torch.is_grad_enabled():
                self._called[id(root)] = weakref.ref(root)
            for _, tensor in tensors_in((args, kwargs)):
                if (data := _values_of(tensor)) is not None:
                    self._recorder().add_input(name, data)

    def after_call(self, module: nn.Module, result: object) -> None:
        for _, tensor in tensors_in(result, depth=2):
            if (data := _values_of(tensor)) is not None:
                self._recorder().add_output(self._find(module)[0], data)

    def end_step(self) -> None:
        """A backward pass may follow one optimizer's step and precede another's, with no call between them."""
        if self._called:
            self._previous, self._called = self._called, {}

    def _add_own(self, recorder: _recorder.StepRecorder, key: str, span: slice, gradient: Tensor | None) -> None:
        if gradient is not None and (data := _values_of(gradient)) is not None and not is_dtensor(gradient):
            recorder.add_own(key, data if span == slice(None) else data.flatten()[span])

    def before_backward(self, hooks: contextlib.ExitStack) -> None:
        """The hooks do not outlive the pass, so the program never meets them."""
        # A pipeline schedule may take a weight's gradient apart from backward().
        if _is_in_pipeline():
            return
        recorder, hooked = self._recorder(), set[str]()
        recorder.begin_backward()
        for key, parameter, reference in self._reduced:
            if (holder := reference()) is not None:
                if found := read_gradient(parameter, holder):
                    recorder.add_before(key, *found)
                else:
                    recorder.clear_gradient(key)
        for parameter, tensor, span in self._sources():
            # Megatron's kernels add to main_grad, and give autograd a dummy.
            if key_of(parameter) not in hooked and not hasattr(tensor, "main_grad"):
                hooked.add(key_of(parameter))
                hook = functools.partial(self._attempt, self._add_own, recorder, key_of(parameter), span)
                hooks.enter_context(tensor.register_hook(hook))

    def _sources(self) -> Iterator[tuple[Parameter, Tensor, slice]]:
        for root in self._roots():
            members = list(models.walk(root))
            yield from gradient_sources([member for _, member in members], models.parameters_of(0, members))

    def _roots(self) -> list[nn.Module]:
        return [root for each in (self._previous | self._called).values() if (root := each()) is not None]

    def after_backward(self) -> None:
        """FSDP has by now put its shards back in the place of the parameters that were hooked."""
        self._reduced = []
        for root in self._roots():
            for parameter in models.parameters_of(0, models.walk(root)):
                if found := read_gradient(parameter, parameter.holder):
                    self._recorder().add_reduced(key_of(parameter), *found)
                    place = dataclasses.replace(parameter, holder=_NO_HOLDER)
                    self._reduced.append((key_of(parameter), place, weakref.ref(parameter.holder)))
