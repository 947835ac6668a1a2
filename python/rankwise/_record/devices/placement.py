"""The functions that create a tensor on a device, move it to one or load it there."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.jit import _builtins
from torch.utils._device import DeviceContext, _device_constructors

from rankwise._record.devices import mapping
from rankwise._record.devices.mapping import mapped
from rankwise._record.patching import replaces

# With `_device_constructors()` and the `*_like` functions, these are all that take a device.
OTHER_FACTORIES = ("normal", "from_file", "from_dlpack")
METHODS = ("new", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros")
# Deserializers are tried in order of priority. PyTorch's own for the CPU has 10, and that for CUDA 20.
DESERIALIZER_PRIORITY = 19


def _map_keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    if "device" in kwargs:
        kwargs["device"] = mapped(kwargs["device"])
    if "pin_memory" in kwargs and mapping.target == "cpu":
        kwargs["pin_memory"] = False
    return kwargs


def _map_factory(owner: Any, name: str) -> None:
    original = getattr(owner, name)

    @replaces(owner, name)
    def factory(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **_map_keywords(kwargs))

    if owner is not Tensor:
        # Pickle and torch.fx find a function by these names, and TorchScript by its identity.
        factory.__module__, factory.__name__, factory.__qualname__ = owner.__name__, name, name
        if operator := _builtins._find_builtin(original):
            _builtins._register_builtin(factory, operator)


def _map_factories() -> None:
    # `with torch.device(...)` looks the originals up in this cached set, so it must be filled before they are replaced.
    constructors = _device_constructors()
    for owner in (torch, torch.fft, torch.nested):
        for name, value in list(vars(owner).items()):
            is_listed = name in OTHER_FACTORIES or (name.endswith("_like") and not name.startswith("_"))
            if is_listed or any(value is constructor for constructor in constructors):
                _map_factory(owner, name)
    for name in METHODS:
        _map_factory(Tensor, name)


def _map_move_method(named: str) -> None:
    @replaces(Tensor, named)
    def moved(self: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
        if device is None or isinstance(device, int):
            device = named if device is None else f"{named}:{device}"
        return self.to(device, non_blocking=non_blocking, **kwargs)


def _map_moves() -> None:
    to, parse_to = Tensor.to, torch._C._nn._parse_to

    @replaces(Tensor, "to")
    def moved(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        device = args[0] if args else kwargs.get("device")
        if args:
            args = (mapped(device), *args[1:])
        result = to(self, *args, **_map_keywords(kwargs))
        if not isinstance(device, str) or device != "cpu" or mapping.target != "cpu" or result is not self:
            return result
        # As `cpu()` copies, so does this. A "cpu" from a tensor, a mesh or DeepSpeed stands for the GPU, though.
        is_spelled_out = torch.compiler.is_dynamo_compiling() or "cpu" in sys._getframe(1).f_code.co_consts
        return result.clone() if is_spelled_out else result

    # Module.to reads its arguments with this.
    @replaces(torch._C._nn, "_parse_to")
    def parsed(*args: Any, **kwargs: Any) -> Any:
        if args:
            args = (mapped(args[0]), *args[1:])
        return parse_to(*args, **_map_keywords(kwargs))

    for named in {*mapping.ACCELERATORS, mapping.target} - {"cpu"}:
        if (named != mapping.target or mapping.real_gpus) and hasattr(Tensor, named):
            _map_move_method(named)


def _copy_to_host() -> None:
    """A move from a GPU makes a copy, and snapshots of weights or of FSDP's gathered state rely on that."""

    @replaces(Tensor, "cpu")
    def copied(self: Tensor, memory_format: torch.memory_format = torch.preserve_format) -> Tensor:
        return self.to("cpu", copy=True, memory_format=memory_format)


def _restore(storage: Any, location: str) -> Any:
    # Accelerate calls its CPU "cpu:0", which torch.load does not know, and Trainer loads its optimizer to that.
    if location.startswith("cpu:"):
        return storage
    target = mapped(location)
    return None if target == location else torch.serialization.default_restore_location(storage, target)


def _cpu_type(tensor_type: Any) -> Any:
    if isinstance(tensor_type, str) and tensor_type.startswith("torch.cuda."):
        mapping.note("device", "cuda")
        return tensor_type.replace(".cuda", "")
    return tensor_type


def _map_tensor_types() -> None:
    convert = Tensor.type

    @replaces(Tensor, "type")
    def converted(self: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        result = convert(self, _cpu_type(dtype), *args, **kwargs)
        # megatron-core's optimizers accept parameters by the names of their types.
        if isinstance(result, str) and sys._getframe(1).f_globals.get("__name__", "").startswith("megatron."):
            return result.replace("torch.", "torch.cuda.")
        return result

    mapping.map_arguments(torch, "set_default_tensor_type", t=_cpu_type)
    for name in list(vars(torch.cuda)):
        if name.endswith("Tensor") and name in vars(torch):
            setattr(torch.cuda, name, getattr(torch, name))


def _ignore_gpu_options() -> None:
    add_group, allow_math = torch.optim.Optimizer.add_param_group, torch._C._set_sdp_use_math

    @replaces(Tensor, "pin_memory")
    def unpinned(self: Tensor, device: Any = None) -> Tensor:
        return self

    @replaces(Tensor, "record_stream")
    def unrecorded(self: Tensor, stream: Any) -> None:
        pass

    @replaces(torch.optim.Optimizer, "add_param_group")
    def never_captured(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        add_group(self, *args, **kwargs)
        if self.param_groups[-1].get("capturable"):
            self.param_groups[-1]["capturable"] = False

    # A program may allow only attention kernels that the CPU lacks.
    @replaces(torch._C, "_set_sdp_use_math")
    def always_allowed(_: bool) -> None:
        allow_math(True)


def install() -> None:
    _map_factories()
    _map_moves()
    mapping.map_arguments(DeviceContext, "__init__", device=mapped)
    mapping.map_arguments(torch.storage, "_to", device=mapped)
    torch.serialization.register_package(DESERIALIZER_PRIORITY, lambda _: None, _restore)
    if mapping.target == "cpu":
        _copy_to_host()
        _map_tensor_types()
        _ignore_gpu_options()
