"""Keep what a rank's loader hands to its collate_fn, and let the reference's collate_fn join that of several ranks."""

import io
import json
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rankwise._linked import _recorder
from rankwise._record.leaves import is_dense, leaves_of, map_leaves
from rankwise._record.trace import Trace

Collate = Callable[[Any], Any]


class Collated(NamedTuple):
    """A batch on its way from a worker to the loader's iterator."""

    batch: Any
    rows: int
    samples: bytes  # Empty if they cannot be pickled.


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        """A sample is often a view, and would take its whole dataset along. And its device is the rank's own."""
        if type(value) is Tensor and is_dense(value) and value.numel() > 0 and not value.is_quantized:
            return _recorder.bytes_of(value.cpu()), value.dtype, tuple(value.shape), value.is_cpu
        return None


class _Unpickler(pickle.Unpickler):
    device: torch.device

    def persistent_load(self, saved: tuple[bytes, torch.dtype, tuple[int, ...], bool]) -> Tensor:
        data, dtype, shape, is_on_cpu = saved
        tensor = torch.frombuffer(bytearray(data), dtype=dtype).view(shape)
        return tensor if is_on_cpu else tensor.to(self.device)


class KeepsSamples:
    def __init__(self, collate: Collate, pickles: bool) -> None:
        self.collate, self._pickles = collate, pickles

    def __call__(self, samples: Any) -> Any:
        if not isinstance(samples, list):
            return self.collate(samples)
        stream = io.BytesIO()
        try:
            # A collate_fn may change the samples, so they are pickled first.
            if self._pickles:
                _Pickler(stream).dump(samples)
        except Exception:
            stream = io.BytesIO()
        return Collated(self.collate(samples), len(samples), stream.getvalue())


def _samples_in(file: str, own: Any) -> list[Any]:
    """The file was written by a rank of this check, which ran the same program."""
    reader = _Unpickler(io.BytesIO(_recorder.bytes_of(_recorder.load_tensor(file))))
    devices = (leaf.device for leaf in leaves_of(own).values() if is_dense(leaf) and not leaf.is_cpu)
    reader.device = next(devices, torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu"))
    return list(reader.load())


def _is_repeatable(own: Any, collate: Collate, plan: dict[str, Any]) -> bool:
    for index, file in enumerate(plan["samples"]):
        for slot, leaf in leaves_of(collate(_samples_in(file, own))).items():
            files = plan["tensors"].get(slot, [])
            if len(files) == len(plan["samples"]) and not _recorder.load_tensor(files[index]).to(leaf).equal(leaf):
                return False
    return True


def _overlaid(batch: Any, plan: dict[str, Any]) -> Any:
    """Random labels alone may not show on which side a batch is padded, so all its tensors decide that together."""
    tensors = {slot: leaf for slot, leaf in leaves_of(batch).items() if is_dense(leaf) and plan["tensors"].get(slot)}

    def overlay(is_left: bool) -> dict[str, tuple[Tensor, int]]:
        tried = {
            slot: _recorder.overlay(_recorder.LocalTensor(leaf), plan["tensors"][slot], is_left)
            for slot, leaf in tensors.items()
        }
        return {slot: found for slot, found in tried.items() if found is not None}

    best = min(overlay(False), overlay(True), key=lambda joined: sum(changed for _, changed in joined.values()))
    return map_leaves(batch, lambda slot, leaf: best[slot][0].to(leaf) if slot in best else leaf)


def _concatenated(own: Any, plan: dict[str, Any]) -> Any:
    def join(slot: str, leaf: Any) -> Any:
        if (files := plan["tensors"].get(slot)) and (leaf.dim() > 0 or len(files) == 1):
            parts = [_recorder.load_tensor(file) for file in files]
            return (torch.cat(parts) if len(parts) > 1 else parts[0]).to(leaf)
        return type(leaf)(map(json.loads, plan["lists"][slot])) if slot in plan["lists"] else leaf

    return map_leaves(own, join)


def joined(own: Any, collate: Collate, plan: dict[str, Any], trace: Trace) -> Any:
    """The batch that `plan` describes, in the place of the reference's `own`."""
    trace.note_fact("joined")
    has_samples = all(plan["samples"])
    is_repeatable = has_samples and _is_repeatable(own, collate, plan)
    is_in_turn = is_repeatable and plan.get("order") == "in_turn"
    if "order" in plan and not is_in_turn:
        trace.note_fact("reordered")
    if not has_samples:
        # The dataset makes whole batches, or its samples cannot be kept, so nothing says where they lie in a tensor.
        if len(plan["samples"]) > 1:
            trace.note_fact("guessed_join")
        return _concatenated(own, plan)
    shares = [_samples_in(file, own) for file in plan["samples"]]
    if is_in_turn:
        shares = [[share[row] for share in shares if row < len(share)] for row in range(max(map(len, shares)))]
    batch = collate([sample for share in shares for sample in share])
    # A collate_fn that masks or mixes at random gives the layout, and the ranks' batches give the values.
    return batch if is_repeatable else _overlaid(batch, plan)
