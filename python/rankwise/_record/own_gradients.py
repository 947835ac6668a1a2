"""Record a sample of what each backward pass adds to each gradient, before any reduction."""

import contextlib
import functools
from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from rankwise._linked import _recorder
from rankwise._record.adapters.dtensor import is_dtensor
from rankwise._record.adapters.fsdp import gathered_parameters
from rankwise._record.layout import Parameter
from rankwise._record.parameters import Parameters
from rankwise._record.patching import never_compiled
from rankwise._record.tensors import local_data
from rankwise._record.trace import Trace, unobserved

# Backward passes in one iteration whose own gradients are recorded.
MAX_PASSES = 256


def gradient_sources(
    modules: list[nn.Module], parameters: Iterable[Parameter]
) -> Iterator[tuple[Parameter, Tensor, slice]]:
    """Each parameter with the tensor that autograd gives its gradient, which may not be what an optimizer holds."""
    whole = slice(None)
    found = {(id(m), key): (p, whole) for m in modules for key, p in m._parameters.items() if p is not None}
    gathered = dict(entry for module in modules for entry in gathered_parameters(module))
    for parameter in parameters:
        key = parameter.owner or 0, parameter.name.rpartition(".")[2]
        tensor, span = gathered.get(key) or found.get(key) or (None, whole)
        if tensor is not None and tensor.requires_grad and not is_dtensor(tensor) and not tensor.is_complex():
            yield parameter, tensor, span


class OwnGradients:
    def __init__(self, trace: Trace, parameters: Parameters) -> None:
        self._trace, self._parameters = trace, parameters
        self._passes = 0
        self._models: set[int] = set()
        self._iteration = 0
        self._first_pass = 0

    def note_call(self, model: int) -> None:
        self._forget_last_iteration()
        self._models.add(model)

    def _forget_last_iteration(self) -> None:
        if self._iteration != self._trace.iteration:
            self._iteration, self._first_pass, self._models = self._trace.iteration, self._passes, set()

    @never_compiled
    def _record(self, parameter: Parameter, span: slice, number: int, gradient: Tensor | None) -> None:
        if gradient is not None and not is_dtensor(gradient) and (data := local_data(gradient)) is not None:
            with unobserved():
                data = data.flatten()[span]
                sample = _recorder.LocalTensor(data[:: _recorder.own_gradient_stride(len(data))])
                self._trace.record_for_rules(
                    "own_gradient", parameter.model, parameter.name, number, str(len(data)), sample
                )

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """For one backward pass. The hooks do not outlive it, so the program never meets them."""
        self._passes += 1
        is_wanted = self._trace.settings.feeds_rules and self._passes - self._first_pass <= MAX_PASSES
        with contextlib.ExitStack() as hooks:
            for model in sorted(self._models) if is_wanted else ():
                modules, parameters = self._parameters.modules_of(model), self._parameters.of_model(model)
                for parameter, tensor, span in gradient_sources(modules, parameters):
                    if self._trace.selects(parameter.name, parameter.aliases):
                        hook = functools.partial(self._record, parameter, span, self._passes)
                        hooks.enter_context(tensor.register_hook(hook))
            yield
