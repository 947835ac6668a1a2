"""Record module calls: the inputs of the outermost, the outputs of all, and which depends on which."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rankwise._record import models, randomness
from rankwise._record.parameters import Parameters
from rankwise._record.patching import never_compiled
from rankwise._record.tensors import PRECISIONS, local_data, placement_of, tensors_in, why_unreadable
from rankwise._record.trace import Trace

LARGEST_OUTPUT_GRADIENT = 1 << 22


@dataclass
class Call:
    id: int
    model: int
    name: str
    key: str
    has_children: bool = False
    random: bool = False
    follows_draw: bool = False


def _sources(outputs: list[Tensor], call: int) -> list[int]:
    """The nearest earlier calls that `outputs` depend on. Tags them, so that later walks end there."""
    nodes: list[Any] = [tensor.grad_fn for tensor in outputs if tensor.grad_fn is not None]
    pending = list(nodes)
    seen, found = set(), set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if "rankwise" in node.metadata:
            found.add(node.metadata["rankwise"])
        else:
            pending += [earlier for earlier, _ in node.next_functions]
    for node in nodes:
        node.metadata["rankwise"] = call
    return sorted(found)


def _is_scalar(tensor: Tensor) -> bool:
    return not tensor.is_nested and tensor.numel() == 1


def _uses_batch_statistics(module: nn.Module) -> bool:
    per_rank = isinstance(module, nn.modules.batchnorm._BatchNorm) and not isinstance(module, nn.SyncBatchNorm)
    return per_rank and (module.training or module.running_mean is None)


class Calls:
    def __init__(self, trace: Trace, parameters: Parameters) -> None:
        self._trace, self._parameters = trace, parameters
        self.stack: list[Call] = []
        self._count = 0
        self._occurrences: Counter[str] = Counter()
        self._generators = randomness.Watch()
        self.has_had_gradient = False

    def _begin(self, model: int, name: str) -> Call:
        stem = f"{self._trace.round}/call/{model}/{name}"
        call = Call(self._count, model, name, f"{stem}#{self._occurrences[stem]}")
        self._count += 1
        self._occurrences[stem] += 1
        return call

    def _record(self, call: Call, role: str, tensors: list[tuple[str, Tensor]]) -> None:
        for slot, tensor in tensors:
            if (data := local_data(tensor)) is not None:
                self._trace.tensor(
                    f"{call.key}/{role}/{slot}",
                    data,
                    placement_of(tensor, data),
                    role=role,
                    model=call.model,
                    name=call.name,
                    call=call.id,
                    slot=slot,
                    computed=tensor.grad_fn is not None,
                )
            elif why := why_unreadable(tensor):
                self._trace.unchecked(f"the {role} of {call.name or 'the model'}", why)

    def _end(self, call: Call, kind: str, outputs: list[tuple[str, Tensor]], record: bool, **traits: bool) -> None:
        if record:
            self._record(call, "output", outputs)
        self._trace.event(
            "call",
            id=call.id,
            parent=self.stack[-1].id if self.stack else -1,
            model=call.model,
            name=call.name,
            type=kind,
            sources=_sources([tensor for _, tensor in outputs], call.id),
            grad=torch.is_grad_enabled(),
            random=call.random,
            follows_draw=call.follows_draw,
            **{"pass": (self.stack or [call])[0].id},
            **traits,
        )

    def _perturb(self, call: Call, module: nn.Module, inputs: object, outputs: list[tuple[str, Tensor]]) -> None:
        trace = self._trace
        # An output that is a view of something older was not rounded here, and is not ours to change.
        older = [*(tensor for _, tensor in tensors_in(inputs)), *module.parameters(False), *module.buffers(False)]
        taken = {data.untyped_storage().data_ptr() for tensor in older if (data := local_data(tensor)) is not None}
        for slot, tensor in outputs:
            data = local_data(tensor)
            if data is None or data.dtype not in PRECISIONS or data.untyped_storage().data_ptr() in taken:
                continue
            self._parameters.computed_in(module, call.model, data.dtype)
            key, precision = f"{call.model}/{call.name}/{slot}", PRECISIONS[data.dtype]
            trace.perturb(data, precision, key)

            def on_gradient(gradient: Tensor | None, key: str = key, precision: str = precision) -> Tensor | None:
                moved = None if gradient is None else gradient.clone()
                if moved is not None and (values := local_data(moved)) is not None:
                    trace.perturb(values, precision, f"{key}/gradient")
                return moved

            if tensor.grad_fn is not None:
                tensor.register_hook(on_gradient)

    def _record_gradients(self, call: Call, outputs: list[tuple[str, Tensor]]) -> None:
        """No reduction has touched these yet, so they tell which rank's loss is wrong, and how it weights a penalty."""
        is_outermost = not self.stack
        for slot, tensor in outputs:

            @never_compiled
            def record(gradient: Tensor | None, key: str = f"{call.key}/output/{slot}/gradient") -> None:
                self.has_had_gradient = True
                if gradient is not None and (data := local_data(gradient)) is not None:
                    if is_outermost:
                        self._trace.event("backward", **{"pass": call.id})
                    if data.numel() <= LARGEST_OUTPUT_GRADIENT and not self._trace.settings.noise_seed:
                        self._trace.tensor(key, data, role="output_gradient", name=call.name)

            if tensor.grad_fn is not None:
                tensor.register_hook(record)

    def observe(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        stack = self.stack
        known = self._parameters.name_of(module)
        if known is None and not module._parameters and not module._modules:
            # An activation or a loss that forward() builds on the spot belongs to no model.
            return run(module, *args, **kwargs)
        model, name = known or self._parameters.adopt(module)
        if stack and (model, name) == (stack[-1].model, stack[-1].name):
            return run(module, *args, **kwargs)

        call, drew = self._begin(model, name), self._generators.advanced()
        if stack:
            stack[-1].has_children = True
            stack[-1].random |= drew
        else:
            call.follows_draw = drew
            if drew:
                self._trace.notice("draws_data")
            self._record(call, "input", [*tensors_in(args), *tensors_in(kwargs)])
        stack.append(call)
        try:
            result = run(module, *args, **kwargs)
        finally:
            stack.pop()
        call.random |= self._generators.advanced()

        outputs = list(tensors_in(result))
        if self._trace.settings.noise_seed and (not call.has_children or module._parameters):
            self._perturb(call, module, (args, kwargs), outputs)
        self._record_gradients(call, [(slot, tensor) for slot, tensor in outputs if not stack or _is_scalar(tensor)])
        if not stack and result is not None and not outputs:
            self._trace.unchecked(f"the output of {name or 'the model'}", f"it is a {type(result).__name__}")
        # The parts of a compiled model are not seen, so it answers for them.
        parts = [module] if call.has_children else module.modules()
        traits = {
            "batch_statistics": any(map(_uses_batch_statistics, parts)),
            "returns_input": not call.has_children
            and any(result is argument for argument in (*args, *kwargs.values())),
            "criterion": isinstance(module, nn.modules.loss._Loss),
        }
        self._end(call, models.type_of(module), outputs, not stack or self._trace.wants(name), **traits)
        return result

    def mark(self, name: str, tensor: Tensor) -> None:
        self._end(self._begin(-1, name), "mark", [("", tensor)], record=True, mark=True)

    def ignore_draws(self) -> None:
        self._generators.advanced()
