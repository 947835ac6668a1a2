"""Notice that a program runs work on side streams, and delay streams when the driver asks for it."""

import os
import sys
import traceback

import torch

from rankwise._linked import _recorder
from rankwise._record import sources
from rankwise._record.patching import never_compiled
from rankwise._record.trace import Trace

# PyTorch's own streams, such as FSDP's, are trusted.
_TRUSTED = tuple(
    os.path.join(sources.TORCH, part) for part in ("distributed", "nn/parallel", "_inductor", "cuda/graphs.py")
)
# `_sleep` counts cycles. A slower clock only makes the delays longer.
CYCLES_PER_SECOND = 2e9


def _is_chosen_by_program() -> bool:
    """Whether code outside PyTorch has called the running operator, with none of the trusted code in between."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        is_generated = str(frame.f_globals.get("__name__")).startswith("torch._inductor")
        if file.startswith(_TRUSTED) or is_generated or frame.f_code.co_name == "_engine_run_backward":
            return False
        if not file.startswith(sources.LIBRARIES) and not sources.is_standard(file):
            return True
    return False


@never_compiled
def _sleep(device: torch.device, seconds: float) -> None:
    with torch.accelerator.device_index(device.index):
        torch.get_device_module(device)._sleep(int(seconds * CYCLES_PER_SECOND))


def begin(settings: _recorder.Settings) -> None:
    _recorder.delay_streams(settings, _sleep)


def watch(trace: Trace, device: torch.device) -> None:
    """Called at the first model call on an accelerator, whose stream then counts as the main one."""
    main = torch.accelerator.current_stream(device)

    @never_compiled
    def is_side_stream() -> bool:
        if torch.accelerator.current_stream(device) == main or not _is_chosen_by_program():
            return False
        trace.note_fact("streams", sources.line_outside_torch())
        if not hasattr(torch.get_device_module(device), "_sleep"):
            trace.note_fact("undelayable", device.type)
        return True

    if not trace.settings.delays_streams:
        _recorder.watch_streams(is_side_stream)
