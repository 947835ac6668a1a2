"""Record what lasts from one step to the next besides trained weights: buffers, other models and loss scales."""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rankwise._linked import _recorder
from rankwise._linked._recorder import LocalTensor
from rankwise._record import models, shadows
from rankwise._record.layout import Placement
from rankwise._record.parameters import Parameters
from rankwise._record.tensors import local_data, placement_of
from rankwise._record.trace import Trace, unobserved

# A frozen weight is read whole only if its version or one of this many evenly spaced elements has changed.
SAMPLED_ELEMENTS = 1024


@dataclass
class Root:
    """An outermost module. One that is not trained is known by `label`, since ranks may call it at other times."""

    module: "weakref.ref[nn.Module]"
    label: str


def has_own_statistics(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._NormBase) and not isinstance(module, nn.SyncBatchNorm)


def _overwrite(data: Tensor) -> None:
    if data.dtype == torch.bool:
        data.data.logical_not_()
    elif data.is_floating_point():
        pattern = torch.arange(data.numel(), device=data.device).view(data.shape) * 7 % 11 + 2
        data.data.copy_((data.abs() + 1) * pattern)
    else:
        data.data.copy_(data.flatten().roll(1).view(data.shape) if data.numel() > 1 else data + 1)


class LastingState:
    def __init__(self, trace: Trace, parameters: Parameters, is_held: Callable[[Tensor], bool]) -> None:
        self._trace, self._parameters, self._is_held = trace, parameters, is_held
        self._roots: dict[int, Root] = {}
        self._shadows: dict[str, shadows.Shadow] = {}
        self._samples: dict[tuple[int, str, str], tuple[int, Tensor]] = {}
        self._labels: Counter[str] = Counter()
        self._trained_models: set[int] = set()
        self._drawn_buffers: set[str] = set()  # By attribute, so that a module's copies count too.
        self._iteration = -1
        self._has_kept = False
        self._loss_scales: weakref.WeakKeyDictionary[Any, Callable[[Any], float]] = weakref.WeakKeyDictionary()

    def add_loss_scale(self, owner: Any, read: Callable[[Any], float]) -> None:
        self._loss_scales[owner] = read

    def on_new_buffer(self, key: str, buffer: Tensor) -> None:
        """Later is too late: DDP broadcasts buffers in one tensor with the weights, and so gives all one origin."""
        if _recorder.origin_of(buffer):
            self._drawn_buffers.add(key)

    def watch_reads(self, is_on: bool) -> None:
        for label in _recorder.watch_reads(is_on and self._has_kept and not self._trace.has_ended):
            self._trace.note_fact(f"read {label}")

    def before_training(self, model: int) -> None:
        """Called before each pass with gradients. Every rank has then done whatever follows a step."""
        is_new = model not in self._trained_models
        self._trained_models.add(model)
        if is_new and self._trace.iteration == 0:
            self._find_shadows(model)
        if is_new or self._iteration != self._trace.iteration:
            self.record()

    def _find_shadows(self, model: int) -> None:
        with unobserved(), torch.no_grad():
            for shadow in shadows.find(self._parameters.of_model(model), not self._trace.settings.check_began):
                self._shadows.setdefault(shadow.label, shadow)
            # Before a checkpoint nothing is logged, so only a shadow that has changed by then must be restored.
            if self._trace.is_waiting:
                self._record_shadows()

    def _record_shadows(self) -> None:
        for shadow in self._shadows.values():
            for name, tensor in shadow.tensors():
                data = None if self._is_held(tensor) else local_data(tensor)
                if data is not None and self._trace.selects(name, []):
                    self._record_kept(-1, shadow.label, name, False, (data, placement_of(tensor, data)))

    def record(self) -> None:
        """Each root is read once in an iteration."""
        trace = self._trace
        if trace.is_waiting or trace.has_ended:
            return
        is_first, self._iteration = self._iteration != trace.iteration, trace.iteration
        with unobserved(), torch.no_grad():
            for module in models.roots(lambda each: self._parameters.name_of(each) is not None):
                known = self._roots.get(id(module))
                if known is not None and known.module() is module:
                    if is_first:
                        self._record_root(module, known)
                elif (root := self._meet(module)) is not None:
                    self._roots[id(module)] = root
                    self._record_root(module, root)
            self._record_shadows()
            for number, (owner, read) in enumerate(list(self._loss_scales.items()) if is_first else []):
                scale = LocalTensor(torch.tensor(float(read(owner)), device="cpu"))
                trace.record_lasting("loss_scale", -1, "the loss scale", f"#{number}", True, scale)

    def _meet(self, module: nn.Module) -> Root | None:
        """None for a model that is to be trained and has not been called, since it has no number yet."""
        weights = models.parameters_of(-1, models.walk(module))
        name = self._parameters.name_of(module)
        is_called_to_train = name is not None and name[0] in self._trained_models
        if any(self._is_held(p.holder) or (is_called_to_train and p.is_trained) for p in weights):
            return None if name is None else Root(weakref.ref(module), "")
        label = models.label_of(module)
        self._labels[label] += 1
        return Root(weakref.ref(module), label if self._labels[label] == 1 else f"{label} ({self._labels[label]})")

    def _record_root(self, module: nn.Module, root: Root) -> None:
        name = self._parameters.name_of(module)
        if root.label and name is not None:
            self._trace.note_fact(f"model {root.label}", str(name[0]))
        model, members = -1 if root.label or name is None else name[0], list(models.walk(module))
        seen: set[int] = set()
        for prefix, member in members:
            for key, buffer in member._buffers.items():
                if buffer is not None and id(buffer) not in seen:
                    seen.add(id(buffer))
                    self._record_buffer(model, root, f"{prefix}.{key}".lstrip("."), member, key)
        for p in models.parameters_of(model, members):
            is_frozen = not p.is_trained
            if not (root.label or is_frozen) or self._is_held(p.holder) or not self._trace.selects(p.name, p.aliases):
                continue
            if found := models.read_parameter(p, p.holder):
                self._record_kept(model, root.label, p.name, is_frozen, found)

    def _record_kept(
        self, model: int, label: str, name: str, is_frozen: bool, found: tuple[Tensor, Placement | None]
    ) -> None:
        if self._has_changed((model, label, name), found[0]):
            self._has_kept = True
            _recorder.label_for_reads(found[0], label)
            self._trace.record_lasting("kept", model, name, label, is_frozen, LocalTensor(*found))

    def _record_buffer(self, model: int, root: Root, name: str, owner: nn.Module, key: str) -> None:
        buffer: Any = owner._buffers[key]
        if (data := local_data(buffer)) is None or not self._trace.selects(name, []):
            return
        if self._trace.iteration == 0:
            if key in self._drawn_buffers:
                self._trace.note_fact(f"drawn {name}")
            files = self._trace.replay.get("weights", {})
            if file := files.get(self._trace.replay_key_of_buffer(model, name, root.label)):
                data.data.copy_(_recorder.load_tensor(file))
        if self._trace.iteration == 1 and name in self._trace.settings.overwritten_buffers:
            _overwrite(data)
        role = "statistics" if has_own_statistics(owner) else "buffer"
        is_saved = key not in owner._non_persistent_buffers_set
        values = LocalTensor(data, placement_of(buffer, data))
        self._trace.record_lasting(role, model, name, root.label, is_saved, values)

    def _has_changed(self, key: tuple[int, str, str], data: Tensor) -> bool:
        if self._trace.settings.delays_streams:  # Comparing samples would wait for the stream.
            return True
        sample = data.flatten()[:: (data.numel() // SAMPLED_ELEMENTS) | 1].clone()
        version = 0 if data.is_inference() else data._version
        before, self._samples[key] = self._samples.get(key), (version, sample)
        return before is None or before[0] != version or _recorder.bytes_of(before[1]) != _recorder.bytes_of(sample)
