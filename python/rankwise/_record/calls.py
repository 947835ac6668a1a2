"""Record module calls: the inputs of the outermost, the outputs of all, and which depends on which."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rankwise._linked._recorder import Call, LocalTensor
from rankwise._record import batch_norm, models, other_generators, randomness, sources
from rankwise._record.parameters import Parameters
from rankwise._record.patching import never_compiled
from rankwise._record.tensors import PRECISIONS, local_data, placement_of, tensors_in, why_unreadable
from rankwise._record.trace import Trace, unobserved


def _nearest_outputs(tensors: list[Tensor]) -> Iterator[dict[str, Any]]:
    """The metadata of the autograd nodes of the nearest module outputs that `tensors` depend on."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if "rankwise" in node.metadata:
            yield node.metadata
        else:
            pending += [earlier for earlier, _ in node.next_functions]


def _sources(outputs: list[Tensor], call: Call) -> set[int]:
    """The nearest earlier calls that `outputs` depend on. Tags their autograd nodes, where later walks end."""
    found = {metadata["rankwise"].id for metadata in _nearest_outputs(outputs)}
    nodes: list[Any] = [tensor.grad_fn for tensor in outputs if tensor.grad_fn is not None]
    for node in nodes:
        node.metadata["rankwise"] = call
    return found


def _inputs_of(args: Any, kwargs: Any) -> list[tuple[str, Tensor]]:
    """Other objects than containers are opened only if they hold all the data, as a batch of graphs does."""
    if found := [*tensors_in(args), *tensors_in(kwargs)]:
        return found
    values = [*enumerate(args), *kwargs.items()]
    fields = {key: getattr(value, "__dict__", None) for key, value in values if not isinstance(value, nn.Module)}
    return list(tensors_in(fields))


def _is_scalar(tensor: Tensor) -> bool:
    return not tensor.is_nested and tensor.numel() == 1


class Calls:
    def __init__(self, trace: Trace, parameters: Parameters) -> None:
        self._trace, self._parameters = trace, parameters
        self.stack: list[Call] = []
        self.modules: list[nn.Module] = []  # Those of `stack`.
        self._generators = randomness.DrawDetector()
        self._other_generators = other_generators.Watch()
        self._drew_before_first_pass: bool | None = None
        self._declared_pass = -1
        self.has_had_gradient = False
        self._backward_source = ""

    def _begin(self, model: int, name: str) -> Call:
        return self._trace.begin_call(model, name, self.stack[-1] if self.stack else None)

    def _record(self, call: Call, role: str, tensors: list[tuple[str, Tensor]]) -> None:
        for slot, tensor in tensors:
            if (data := local_data(tensor)) is not None:
                values, computed = LocalTensor(data, placement_of(tensor, data)), tensor.grad_fn is not None
                with unobserved():
                    self._trace.record_activation(role, call, slot, values, computed)
            elif reason := why_unreadable(tensor):
                self._trace.note_unchecked(f"the {role} of {call.name or 'the model'}", reason, False)

    def _end(self, call: Call, kind: str, outputs: list[tuple[str, Tensor]]) -> None:
        if self._trace.selects_outputs(call):
            self._record(call, "output", outputs)
        self._trace.end_call(call, kind, _sources([tensor for _, tensor in outputs], call), torch.is_grad_enabled())

    def _perturb(self, call: Call, module: nn.Module, inputs: object, outputs: list[tuple[str, Tensor]]) -> None:
        trace = self._trace
        # An output that is a view of an input, a weight or a buffer was not rounded by this call, and must not change.
        older = [*(tensor for _, tensor in tensors_in(inputs)), *module.parameters(False), *module.buffers(False)]
        taken = {data.untyped_storage().data_ptr() for tensor in older if (data := local_data(tensor)) is not None}
        for slot, tensor in outputs:
            data = local_data(tensor)
            if data is None or data.dtype not in PRECISIONS or data.untyped_storage().data_ptr() in taken:
                continue
            dtype = torch.float16 if trace.uses_tf32 and data.dtype == torch.float32 else data.dtype
            self._parameters.note_precision(module, call.model, dtype)
            precision = PRECISIONS[dtype]
            trace.perturb(data, precision, trace.output_seed(call, slot, False))

            def on_gradient(gradient: Tensor | None, slot: str = slot, precision: str = precision) -> Tensor | None:
                moved = None if gradient is None else gradient.clone()
                if moved is not None and (values := local_data(moved)) is not None:
                    trace.perturb(values, precision, trace.output_seed(call, slot, True))
                return moved

            if tensor.grad_fn is not None:
                tensor.register_hook(on_gradient)

    def _hook_gradients(self, call: Call, outputs: list[tuple[str, Tensor]]) -> None:
        """The gradients of outputs show a rank's own loss, and where in the backward pass a fault begins."""
        for slot, tensor in outputs:
            node: Any = tensor.grad_fn
            if node is None:
                continue

            @never_compiled
            def record(gradient: Tensor | None, slot: str = slot, metadata: Any = node.metadata) -> None:
                self.has_had_gradient = True
                if gradient is not None and (data := local_data(gradient)) is not None:
                    self._trace.record_backward(call, self._backward_source)
                    with unobserved():
                        self._trace.record_output_gradient(call, slot, LocalTensor(data), "rankwise_loss" in metadata)

            tensor.register_hook(record)

    def before_backward(self, losses: object) -> None:
        self._backward_source = sources.own_line()
        for metadata in _nearest_outputs([tensor for _, tensor in tensors_in(losses) if _is_scalar(tensor)]):
            metadata["rankwise_loss"] = True

    def loss_factor(self, losses: object) -> float:
        """What the check wants `losses` to be multiplied by."""
        settings = self._trace.settings
        if not settings.loss_weights:
            return settings.loss_factor
        weights = settings.loss_weights.get(self._trace.rank, {})
        outputs = _nearest_outputs([tensor for _, tensor in tensors_in(losses)])
        passes = {metadata["rankwise"].pass_id for metadata in outputs} & weights.keys()
        return settings.loss_factor * (weights[min(passes)] if passes else 1)

    def _begin_pass(self, call: Call, inputs: list[tuple[str, Tensor]]) -> None:
        drew = self.record_other_draws()
        if self._drew_before_first_pass is None:
            self._drew_before_first_pass = drew
        self._record(call, "input", inputs)
        if (ranks := self._trace.ranks) is not None:
            values = {slot: LocalTensor(data) for slot, tensor in inputs if (data := local_data(tensor)) is not None}
            with unobserved():
                ranks.begin_pass(self._trace.iteration, call.model, call.name, torch.is_grad_enabled(), values)

    def record_other_draws(self) -> bool:
        """Returns whether there were any."""
        if not self._trace.settings.feeds_rules or (digest := self._other_generators.advanced()) is None:
            return False
        with unobserved():
            state = LocalTensor(torch.tensor([digest], device="cpu"))
            self._trace.record_for_rules("generator_state", -1, "", -1, "", state)
        return True

    def declare_replicated(self, tensor: Tensor, ranks: list[int]) -> None:
        """Only a pass's first declaration is about its input. A later one may follow a gather."""
        if not self.stack or self._declared_pass == self.stack[0].id or not self._trace.settings.feeds_rules:
            return
        self._declared_pass = self.stack[0].id
        if len(ranks) > 1 and (data := local_data(tensor)) is not None:
            group = ",".join(map(str, ranks))
            with unobserved():
                self._trace.record_for_rules("replicated", -1, "", self._declared_pass, group, LocalTensor(data))

    def observe(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        stack = self.stack
        known = self._parameters.name_of(module)
        if known is None and not module._parameters and not module._modules:
            # An activation or a loss that forward() builds on the spot belongs to no model.
            return run(module, *args, **kwargs)
        model, name = known or self._parameters.register(module)
        if stack and (model, name) == (stack[-1].model, stack[-1].name):
            return run(module, *args, **kwargs)

        call, drew = self._begin(model, name), self._generators.advanced()
        if stack:
            stack[-1].has_children = True
            stack[-1].random |= drew
        else:
            call.follows_draw = drew
            if drew:
                self._trace.note_fact("draws_data")
            self._begin_pass(call, _inputs_of(args, kwargs))
        stack.append(call)
        self.modules.append(module)
        try:
            result = run(module, *args, **kwargs)
        finally:
            stack.pop()
            self.modules.pop()
        call.random |= self._generators.advanced()

        outputs = list(tensors_in(result))
        if self._trace.is_noisy and (not call.has_children or module._parameters):
            self._perturb(call, module, (args, kwargs), outputs)
        is_wanted = self._trace.selects_outputs(call) and not self._trace.is_noisy
        self._hook_gradients(
            call, [(slot, each) for slot, each in outputs if is_wanted or not stack or _is_scalar(each)]
        )
        if not stack and result is not None and not outputs:
            reason = f"it is a {type(result).__name__}"
            self._trace.note_unchecked(f"the output of {name or 'the model'}", reason, False)
        # The calls inside a compiled model are not seen, so its own call carries their flag.
        parts = [module] if call.has_children else module.modules()
        call.batch_statistics |= any(map(batch_norm.is_per_rank, parts))
        call.returns_input = not call.has_children and any(result is argument for argument in (*args, *kwargs.values()))
        call.evaluates = not module.training
        call.criterion = isinstance(module, nn.modules.loss._Loss)
        self._end(call, models.type_of(module), outputs)
        return result

    def mark(self, name: str, tensor: Tensor) -> None:
        self._end(self._begin(-1, name), "mark", [("", tensor)])

    def note_draw(self, is_replayed: bool) -> None:
        """A draw in a module that is known to be the ranks' makes no difference between the runs."""
        self.stack[-1].random |= not is_replayed
        self._generators.advanced()

    def note_unobserved_draws(self) -> None:
        if self.stack:
            self.stack[-1].random |= self._generators.advanced()

    def ignore_draws(self) -> None:
        self._generators.advanced()
        self._other_generators.advanced()

    def note_optimizer(self) -> None:
        """What was drawn before an optimizer exists is a seed or a weight, even if a pass has come in between."""
        self._other_generators.advanced()
        if self._drew_before_first_pass and not self.has_had_gradient:
            self._trace.note_fact("drew_in_setup")
