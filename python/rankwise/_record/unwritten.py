"""Fill parameters that are only allocated with NaN, so that it shows if nothing initialises them."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from rankwise._linked import _recorder
from rankwise._record import current
from rankwise._record.patching import replaces
from rankwise._record.tensors import local_data
from rankwise._record.trace import unobserved


def _floats_of(tensor: Tensor) -> Tensor | None:
    data = local_data(tensor)
    has_nan = data is not None and (data.is_floating_point() or data.is_complex()) and data.element_size() > 1
    return data if has_nan else None


def _fill(tensors: Iterable[Tensor]) -> None:
    if current.session is not None and current.session.trace.settings.feeds_rules:
        for data in map(_floats_of, tensors):
            if data is not None:
                data.fill_(float("nan"))


def names_of_unwritten(tensors: Iterable[tuple[str, Tensor]]) -> list[str]:
    with unobserved():
        return [name for name, tensor in tensors if (data := _floats_of(tensor)) is not None and data.isnan().any()]


def install() -> None:
    to_empty = nn.Module.to_empty

    @replaces(nn.Module, "to_empty")
    def filled(self: nn.Module, *, device: Any, recurse: bool = True) -> Any:
        result = to_empty(self, device=device, recurse=recurse)
        if current.session is not None:
            current.session.trace.note_fact("meta_init")
        _fill([*self.parameters(recurse), *self.buffers(recurse)])
        return result

    def on_registration(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if current.session is not None and parameter is not None and _recorder.is_unwritten(parameter):
            _fill([parameter])

    register_module_parameter_registration_hook(on_registration)
