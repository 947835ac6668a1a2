"""Record what a rank draws with PyTorch's random operators, and in a replay give those numbers to the reference."""

import hashlib
import os
import sys
from types import FrameType

import torch
from torch import Tensor

from rankwise._linked import _recorder
from rankwise._linked._recorder import Call, LocalTensor
from rankwise._record.sources import LIBRARIES, TORCH, constructs_module
from rankwise._record.tensors import local_data
from rankwise._record.trace import Trace, rank_and_world, unobserved

# Draws between model calls that are kept: an evaluation on one rank may make hundreds. Long runs keep more.
MAX_DRAWS = 4096
MAX_DRAWS_PER_STEP = 64
# Before the first model call, larger draws and those beyond this total are weights or whole datasets.
MAX_EARLY_ELEMENTS = 1 << 22
MAX_EARLY_TOTAL = 1 << 24

# A compiled graph draws only seeds, and a loader's seeds show in its batches.
_IGNORED = tuple(os.path.join(TORCH, part) for part in ("_inductor", "_functorch/_aot_autograd", "utils/data"))
_INITIALISERS = os.path.join(TORCH, "nn", "init.py")


def _place(frame: FrameType | None) -> tuple[str, bool] | None:
    """The program's innermost line, and whether it is building a module. None for a draw that is not the program's."""
    line, is_building = "", False
    while frame is not None:
        code = frame.f_code
        if code.co_filename.startswith(_IGNORED):
            return None
        if not line and not code.co_filename.startswith(LIBRARIES):
            line = f"{os.path.basename(code.co_filename)}:{frame.f_lineno}"
        is_building |= code.co_filename == _INITIALISERS or constructs_module(frame)
        frame = frame.f_back
    return line, is_building


def _identity_of(result: Tensor, fingerprint: str) -> bytes:
    """Two masks often have one fingerprint, so the generator's state after the draw tells them apart."""
    state = (
        torch.get_rng_state() if result.is_cpu else torch.get_device_module(result.device).get_rng_state(result.device)
    )
    return hashlib.blake2b(_recorder.bytes_of(state) + fingerprint.encode()).digest()


class Draws:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._count = 0
        # Until the first model call, a process may not know its rank, or which draws become weights.
        self._early: list[tuple[str, str, Tensor]] | None = []
        self._early_elements = 0
        # A recomputation restores the generator and draws the same numbers again. It must get the same in their place.
        self._replaced: dict[bytes, Tensor] = {}

    def observe(self, operator: str, result: Tensor, fingerprint: str, call: Call | None) -> bool:
        """Returns whether `result` is now known to hold what the ranks drew for the same samples."""
        if (place := _place(sys._getframe())) is None:
            return False
        line, is_building = place
        if is_building and operator.endswith("_"):
            return False
        module = "" if call is None else f" in {call.name or 'the model'}"
        site = f"{line} ({operator.removeprefix('aten::')}{module}{'' if torch.is_grad_enabled() else ', no_grad'})"
        is_proved = self._replay(site, result, fingerprint, call, is_building, not operator.endswith(("_", "_like")))
        if not self._trace.settings.feeds_rules:
            return is_proved
        if self._early is None:
            self._record(site, result, call)
        elif result.numel() <= MAX_EARLY_ELEMENTS and self._early_elements < MAX_EARLY_TOTAL:
            self._early_elements += result.numel()
            self._early.append((site, fingerprint, result.detach().clone()))
        return is_proved

    def _replay(self, site: str, own: Tensor, key: str, call: Call | None, is_building: bool, is_factory: bool) -> bool:
        if (ranks := self._trace.ranks) is None or own.is_complex():
            return False
        may_grow = is_factory and not is_building
        values, is_proved, facts = ranks.draw(site, LocalTensor(own), call is not None, may_grow, rank_and_world()[0])
        for fact in () if is_building else facts:
            self._trace.note_fact(fact, f"{self._trace.iteration} {site}" if fact == "own_draws" else site)
        if values is not None and values.shape != own.shape:
            own.data = values.to(own)
        elif values is not None:
            own.data.copy_(values)
            self._replaced[_identity_of(own, key)] = values
        return is_proved

    def repeat(self, result: Tensor, fingerprint: str) -> None:
        """For a draw during the backward pass."""
        values = self._replaced.get(_identity_of(result, fingerprint)) if self._replaced else None
        if values is not None and values.shape == result.shape:
            result.data.copy_(values)

    def _record(self, site: str, values: Tensor, call: Call | None) -> None:
        self._count += call is None
        if call is not None or self._count <= max(MAX_DRAWS, MAX_DRAWS_PER_STEP * self._trace.settings.steps):
            with unobserved():
                self._trace.record_for_rules("draw", -1, site, call.pass_id if call else -1, "", LocalTensor(values))

    def record_early(self, weights: list[Tensor]) -> None:
        """Called at the first model call. Records the early draws, except from sites that drew any of `weights`."""
        early, self._early = self._early or [], None
        origins = {_recorder.origin_of(data) for weight in weights if (data := local_data(weight)) is not None}
        sites_of_weights = {site for site, fingerprint, _ in early if fingerprint in origins}
        for site, _, values in early:
            if site not in sites_of_weights:
                self._record(site, values, None)
