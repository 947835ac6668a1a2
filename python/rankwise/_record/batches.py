"""Record what each DataLoader yields, and in a replay give the reference the ranks' batches, joined."""

import contextlib
import json
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from rankwise._linked import _recorder
from rankwise._record import collating, epochs, other_generators, randomness, sources
from rankwise._record.leaves import is_dense, is_plain, leaves_of
from rankwise._record.trace import Trace, rank_and_world, unobserved


def _sampler_of(iterator: Any) -> Any:
    return getattr(iterator._index_sampler, "sampler", iterator._index_sampler)


def _source_of_indices(iterator: Any) -> Any:
    """Any other batch sampler than PyTorch's may keep only this rank's part of what its own sampler gives."""
    batches = iterator._index_sampler
    return batches.sampler if getattr(type(batches), "__iter__", None) is BatchSampler.__iter__ else batches


def _describe(sampler: Any) -> _recorder.Sampler | None:
    if not isinstance(sampler, DistributedSampler):
        return None
    seed = (sampler.seed + sampler.epoch) % 2**63 if sampler.shuffle else 0
    return _recorder.Sampler(sampler.num_replicas, sampler.rank, seed)


def _shuffles(sampler: Any) -> bool:
    if isinstance(sampler, DistributedSampler):
        return sampler.shuffle
    return isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)


def _length_of(iterator: Any) -> int:
    with contextlib.suppress(TypeError, NotImplementedError):
        return -1 if isinstance(iterator._dataset, IterableDataset) else len(iterator._index_sampler)
    return -1


def batch_of(result: Any) -> Any:
    return result.batch if isinstance(result, collating.Collated) else result


class Batches:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._iterators: Counter[str] = Counter()
        self.position = ""  # As the fact of that name.
        self._last: epochs.Loader | None = None  # The one that was read last.
        self._trained: dict[str, epochs.Loader] = {}  # By site.

    def prepare(self, iterator: Any) -> None:
        """Called before a new iterator makes its fetcher or starts its workers."""
        if self._trace.settings.feeds_rules and iterator._auto_collation:
            iterator._collate_fn = collating.KeepsSamples(iterator._collate_fn, pickles=rank_and_world()[1] > 1)

    def _next_id(self, iterator: Any) -> str:
        """Ranks may read different loaders, so an iterator is known by where the program first reads from it."""
        if iterator._num_yielded == 0 or not hasattr(iterator, "_rankwise_id"):
            site = sources.line_outside_torch()
            iterator._rankwise_line = sources.own_line()
            iterator._rankwise_id = f"{site}#{self._iterators[site]}"
            self._iterators[site] += 1
        return f"{iterator._rankwise_id}/{iterator._num_yielded}"

    def _record(self, name: str, result: Any, iterator: Any, drew: bool) -> None:
        sizes: list[int] = []
        lists: dict[str, list[str]] = {}
        is_opaque = False
        for slot, leaf in leaves_of(batch_of(result)).items():
            if is_dense(leaf):
                with unobserved():
                    self._trace.record_batch_tensor(name, slot, _recorder.LocalTensor(leaf.detach()))
                sizes += leaf.shape[:1]
            elif isinstance(leaf, list | tuple):
                lists[slot] = [json.dumps(item) for item in leaf]
                sizes.append(len(leaf))
            else:
                is_opaque |= not is_plain(leaf)
        rows = next(iter(sizes), 1)
        if isinstance(result, collating.Collated):
            rows = result.rows
            if result.samples:
                samples = torch.frombuffer(bytearray(result.samples), dtype=torch.uint8)
                self._trace.record_for_rules("samples", -1, name, -1, "", _recorder.LocalTensor(samples))
        sampler, length, workers = _sampler_of(iterator), _length_of(iterator), iterator._num_workers
        self._trace.record_batch(
            name, rows, drew, lists, is_opaque, _describe(sampler), length, workers, _shuffles(sampler)
        )
        seed = sampler.seed + sampler.epoch if isinstance(sampler, DistributedSampler) and sampler.shuffle else 0
        self.position = f"{iterator._num_yielded - 1} {seed}"
        if drew and workers == 0:
            self._trace.note_fact("loader_draws")

    def observe(self, iterator: Any, fetch: Callable[[Any], Any]) -> Any:
        if not self._trace.admit_batch():
            return batch_of(fetch(iterator))
        name = self._next_id(iterator)
        plans = self._trace.replay.get("batches")
        plan = plans[rank_and_world()[0]].get(name, {}) if plans else {}
        if plan is None:
            raise StopIteration
        if self._trace.settings.short_epochs and iterator._num_yielded > 0 and _length_of(iterator) > 0:
            self._trace.record_epoch_end(name)
            raise StopIteration
        generators, others = randomness.DrawDetector(), other_generators.Watch()
        generators.advanced()
        try:
            result = fetch(iterator)
        except StopIteration:
            self._trace.record_epoch_end(name)
            raise
        # A worker's generators cannot be seen from this process.
        drew = generators.advanced() or others.advanced() is not None or iterator._num_workers > 0
        self._record(name, result, iterator, drew)
        place = iterator._rankwise_id, iterator._rankwise_line
        self._last = epochs.Loader(*place, iterator._dataset, _source_of_indices(iterator), iterator._sampler_iter)
        if not plan:
            return batch_of(result)
        collate = iterator._collate_fn
        collate = collate.collate if isinstance(collate, collating.KeepsSamples) else collate
        return collating.joined(batch_of(result), collate, plan, self._trace)

    @property
    def is_reading_untrained_loader(self) -> bool:
        """Whether the last batch came from none of the loaders that the program has trained on."""
        return (
            bool(self._trained) and self._last is not None and self._last.name.rpartition("#")[0] not in self._trained
        )

    def note_backward(self) -> None:
        if self._last is not None and self._trace.settings.feeds_rules:
            self._trained.setdefault(site := self._last.name.rpartition("#")[0], self._last)
            if isinstance(sampler := self._last.sampler, DistributedSampler) and sampler.shuffle and sampler.epoch == 0:
                self._trace.note_fact("fixed_shuffle", site)

    def record_epochs(self) -> None:
        for loader in self._trained.values():
            epochs.record_epoch(self._trace, loader)
