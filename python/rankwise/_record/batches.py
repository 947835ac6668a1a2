"""Record what each DataLoader yields, and in a replay give the reference the ranks' batches, concatenated."""

import copy
import json
import os
import random
import sys
import traceback
from collections import Counter
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from rankwise._linked import _recorder
from rankwise._record import randomness
from rankwise._record.tensors import child_slot, children
from rankwise._record.trace import Trace, unobserved

_LIBRARIES = (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, str | int | float)


def _map_leaves(value: Any, slot: str, change: Callable[[str, Any], Any]) -> Any:
    """A copy of a batch with each leaf changed. A list of plain values, one per sample, is one leaf."""
    items = children(value)
    if items is None or (isinstance(value, list | tuple) and all(map(_is_plain, value))):
        return change(slot, value)
    changed = {key: _map_leaves(item, child_slot(slot, key), change) for key, item in items}
    if all(changed[key] is item for key, item in items):
        return value
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))(changed.values())
    result = copy.copy(value)
    for key, item in changed.items():
        if isinstance(result, MutableMapping):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result


def _sampler_of(iterator: Any) -> _recorder.Sampler | None:
    sampler = getattr(iterator._index_sampler, "sampler", iterator._index_sampler)
    if not isinstance(sampler, DistributedSampler):
        return None
    seed = (sampler.seed + sampler.epoch) % 2**63 if sampler.shuffle else 0
    return _recorder.Sampler(sampler.num_replicas, sampler.rank, seed)


def _other_generators() -> object:
    numpy = sys.modules.get("numpy.random")
    return random.getstate(), numpy and numpy.get_state()[2]


class Batches:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._iterators: Counter[str] = Counter()

    def _next_id(self, iterator: Any) -> str:
        """Ranks may read different loaders, so an iterator is known by where the program first reads from it."""
        if iterator._num_yielded == 0 or not hasattr(iterator, "_rankwise_id"):
            frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
            file, line = next((place for place in frames if not place[0].startswith(_LIBRARIES)), ("", 0))
            site = f"{os.path.basename(file)}:{line}"
            iterator._rankwise_id = f"{site}#{self._iterators[site]}"
            self._iterators[site] += 1
        return f"{iterator._rankwise_id}/{iterator._num_yielded}"

    def _record(self, name: str, batch: Any, iterator: Any, drew: bool) -> None:
        shapes: list[list[int]] = []
        lists: dict[str, list[str]] = {}
        opaque: list[str] = []

        def record(slot: str, leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
                values = _recorder.LocalTensor(leaf.detach())
                with unobserved():
                    self._trace.record_batch_tensor(name, slot, values)
                shapes.append(list(leaf.shape))
            elif isinstance(leaf, list | tuple):
                lists[slot] = [json.dumps(item) for item in leaf]
                shapes.append([len(leaf)])
            elif not _is_plain(leaf):
                opaque.append(slot)
            return leaf

        _map_leaves(batch, "", record)
        shape = next((shape for shape in shapes if shape), [1])
        size = getattr(iterator._index_sampler, "batch_size", None)
        rows = shape[shape.index(size) if size in shape else 0]
        self._trace.record_batch(name, rows, drew, lists, bool(opaque), _sampler_of(iterator))

    @staticmethod
    def _joined(batch: Any, replay: dict[str, Any]) -> Any:
        def join(slot: str, leaf: Any) -> Any:
            if parts := replay["tensors"].get(slot):
                return torch.cat([_recorder.load_tensor(file) for file in parts["files"]], parts["dim"]).to(leaf)
            return type(leaf)(map(json.loads, replay["lists"][slot])) if slot in replay["lists"] else leaf

        return _map_leaves(batch, "", join)

    def observe(self, iterator: Any, fetch: Callable[[Any], Any]) -> Any:
        if not self._trace.admit_batch():
            return fetch(iterator)
        name = self._next_id(iterator)
        replay = self._trace.replay.get("batches", {}).get(name, {})
        if replay is None:
            raise StopIteration
        generators, others = randomness.DrawDetector(), _other_generators()
        generators.advanced()
        try:
            batch = fetch(iterator)
        except StopIteration:
            self._trace.record_epoch_end(name)
            raise
        # A worker's generators cannot be seen from this process.
        drew = generators.advanced() or others != _other_generators() or iterator._num_workers > 0
        self._record(name, batch, iterator, drew)
        return self._joined(batch, replay) if replay else batch
