"""torch.cuda and torch.accelerator: what they answer when the target does their work."""

import collections
import contextlib
import functools
import os
import resource
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from rankwise._record.devices import counting, generators, mapping, streams
from rankwise._record.patching import replaces

# An A100's, so that programs choose bfloat16 and no kernels for 8-bit floats.
CAPABILITY = (8, 0)
MULTIPROCESSORS = 108
# Set by torchrun, Open MPI and Slurm, and then by launchers that give only the whole job's size.
RANK_COUNTS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS", "WORLD_SIZE", "PMI_SIZE")
# What a program is shown when no launcher has started it: the fewest GPUs on which it would spawn ranks.
UNLAUNCHED_DEVICES = 2
# A device index is a signed byte.
MOST_DEVICES = 128

NO_EFFECT = """
    init synchronize empty_cache empty_host_cache ipc_collect seed seed_all set_sync_debug_mode
    set_per_process_memory_fraction reset_peak_memory_stats reset_accumulated_memory_stats reset_max_memory_allocated
    reset_max_memory_cached _record_memory_history _dump_snapshot _set_allocator_settings _sleep
""".split()  # noqa: SIM905
USED_BYTES = """
    memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_cached max_memory_cached
    device_memory_used
""".split()  # noqa: SIM905
GAUGES = ("utilization", "memory_usage", "temperature", "power_draw", "clock_rate")
# Inductor finds out whether there is a GPU by calling these and catching their errors.
PROBES = ("get_device_properties", "get_device_name", "get_device_capability")

_index = 0


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def device_count() -> int:
    launched = (int(os.environ[name]) for name in RANK_COUNTS if name in os.environ)
    return next(launched, 0) or counting.shown(UNLAUNCHED_DEVICES)


def _current_device() -> int:
    return _index


def _set_device(device: Any) -> None:
    global _index
    index = device if isinstance(device, int | None) else torch.device(device).index
    if index is not None and index >= 0:
        _index = index


class _DeviceContext:
    def __init__(self, device: Any) -> None:
        self._device, self._outer = device, 0

    def __enter__(self) -> None:
        self._outer = _index
        _set_device(self._device)

    def __exit__(self, *_: object) -> None:
        _set_device(self._outer)


def _total_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _used_bytes(*args: Any, **kwargs: Any) -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _memory_info(device: Any = None) -> tuple[int, int]:
    return _total_bytes() - _used_bytes(), _total_bytes()


def _memory_stats(device: Any = None) -> dict[str, int]:
    kinds = ("allocated", "reserved", "active", "requested")
    used = {f"{kind}_bytes.all.{when}": _used_bytes() for kind in kinds for when in ("current", "peak")}
    return collections.defaultdict(int, used)


def _properties(device: Any = None) -> SimpleNamespace:
    major, minor = CAPABILITY
    sizes = {"total_memory": _total_bytes(), "multi_processor_count": MULTIPROCESSORS, "warp_size": 32}
    return SimpleNamespace(
        name="CPU", gcnArchName="CPU", uuid="CPU", major=major, minor=minor, is_integrated=0, **sizes
    )


@contextlib.contextmanager
def _no_context(*args: Any, **kwargs: Any) -> Iterator[None]:
    yield


def _refuse_graph(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError("--device cpu cannot capture a CUDA graph; switch graphs off in the program")


def _stand_ins() -> dict[str, Any]:
    """By name, for whichever device module has that name."""
    return {
        **dict.fromkeys(NO_EFFECT, _constant(None)),
        **dict.fromkeys(USED_BYTES, _used_bytes),
        **dict.fromkeys(GAUGES, _constant(0)),
        **dict.fromkeys(("current_device", "current_device_index", "current_device_idx"), _current_device),
        **dict.fromkeys(("set_device", "set_device_index", "set_device_idx"), _set_device),
        **dict.fromkeys(("device", "device_index"), _DeviceContext),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), _memory_info),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), generators.manual_seed),
        **dict.fromkeys(("stream", "StreamContext"), streams.StreamContext),
        "Stream": streams.Stream,
        "Event": streams.Event,
        "current_stream": streams.current_stream,
        "default_stream": streams.default_stream,
        "set_stream": streams.set_stream,
        "initial_seed": generators.initial_seed,
        "get_rng_state": generators.get_rng_state,
        "get_rng_state_all": lambda: [generators.get_rng_state() for _ in range(device_count())],
        "set_rng_state": generators.set_rng_state,
        "set_rng_state_all": generators.set_rng_state_all,
        "memory_stats": _memory_stats,
        "memory_summary": _constant("The program runs on the CPU.\n"),
        "memory_snapshot": lambda *args, **kwargs: [],
        "_snapshot": lambda *args, **kwargs: {"segments": [], "device_traces": []},
        "get_device_properties": _properties,
        "get_device_name": _constant("CPU"),
        "get_device_capability": _constant(CAPABILITY),
        "can_device_access_peer": _constant(True),
        "is_current_stream_capturing": _constant(False),
        "make_graphed_callables": lambda callables, *args, **kwargs: callables,
        "graph": _refuse_graph,
    }


def _stand_in(owner: Any, name: str, stand_in: Any) -> None:
    if isinstance(stand_in, type):
        setattr(owner, name, stand_in)
        return

    original, is_probe = getattr(owner, name), name in PROBES

    # Each name gets a function of its own, because torch.compile keeps its rules by a function's identity.
    @replaces(owner, name)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return (original if is_probe and not mapping.called_by_program() else stand_in)(*args, **kwargs)


def _answer(owner: Any, name: str, for_program: Callable[..., Any], for_pytorch: Any) -> None:
    """PyTorch must know that there is no such device, or it would call the driver."""

    @replaces(owner, name)
    def answer(*args: Any, **kwargs: Any) -> Any:
        return for_program(*args, **kwargs) if mapping.called_by_program() else for_pytorch


def _pretend_cuda_exists() -> None:
    for name in ("is_available", "is_initialized", "is_bf16_supported", "is_tf32_supported"):
        _answer(torch.cuda, name, _constant(True), False)
    _answer(torch.cuda, "device_count", device_count, 0)
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        _stand_in(torch.cuda.nvtx, name, _constant(0))
    for name in ("start", "stop"):
        _stand_in(torch.cuda.profiler, name, _constant(None))
    _stand_in(torch.autograd.profiler, "emit_nvtx", _no_context)
    _stand_in(torch.cuda.nccl, "version", _constant((2, 27, 0)))
    profiler = SimpleNamespace(cudaProfilerStart=_constant(0), cudaProfilerStop=_constant(0))
    _stand_in(torch.cuda, "cudart", _constant(profiler))


def _pretend_accelerator_exists() -> None:
    _answer(torch.accelerator, "is_available", _constant(True), False)
    _answer(torch.accelerator, "device_count", device_count, 0)
    _answer(torch.accelerator, "current_accelerator", _constant(torch.device("cuda")), None)
    # A build for CUDA gives "cuda" here even where there is no GPU.
    _stand_in(torch._C, "_get_accelerator", _constant(torch.device("cpu")))


def _pretend_generators_exist() -> None:
    torch.cuda.default_generators = (generators.DefaultGenerator(),) * MOST_DEVICES  # type: ignore[assignment]
    # Megatron sets a generator's state through this, which would wait for CUDA to start.
    _answer(torch.cuda, "_lazy_call", lambda call, **kwargs: call(), None)


def _call_mapped(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*(value if isinstance(value, int) else mapping.mapped(value) for value in args), **kwargs)


def _forwards() -> dict[str, Any]:
    """The target's own functions and classes, for a target that is an accelerator."""
    module = torch.get_device_module(mapping.target)
    found = {name: getattr(module, name) for name in _stand_ins() if hasattr(module, name)}
    return {name: f if isinstance(f, type) else functools.partial(_call_mapped, f) for name, f in found.items()}


def install() -> None:
    stand_ins = _stand_ins()
    modules = [getattr(torch, name, None) for name in mapping.ACCELERATORS if name != mapping.target]
    if mapping.target == "cpu":
        modules.append(torch.accelerator)
        _pretend_accelerator_exists()
        _pretend_generators_exist()
        # A program gets here through torch.get_device_module, and expects a GPU's module.
        for name in (*USED_BYTES, "memory_stats", "empty_cache", "reset_peak_memory_stats", "get_device_properties"):
            vars(torch.cpu).setdefault(name, stand_ins[name])
    else:
        stand_ins |= _forwards()
    if mapping.target != "cuda":
        _pretend_cuda_exists()
    for module in modules:
        for owner in (module, getattr(module, "memory", None), getattr(module, "random", None)):
            for name, stand_in in stand_ins.items():
                if hasattr(owner, name):
                    _stand_in(owner, name, stand_in)
