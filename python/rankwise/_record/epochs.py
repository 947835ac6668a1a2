"""Record digests of the samples that each training loader gives this rank in an epoch.

A few steps see too few samples to show that ranks overlap. The dataset is read once the recording is over, when that
can no longer change the program's course.
"""

import contextlib
import hashlib
import itertools
import operator
import random
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
)

from rankwise._linked import _recorder
from rankwise._record.leaves import is_dense, is_plain, leaves_of
from rankwise._record.trace import Trace

MAX_SAMPLES = 2048
MAX_SECONDS = 1.0
READ_TWICE = 8
# Listing an epoch's indices takes about a second for this many.
MAX_EPOCH = 1 << 21
# These give the same set of indices when they are asked again, and call no collective.
_SAMPLERS = {kind.__iter__ for kind in (DistributedSampler, RandomSampler, SequentialSampler, SubsetRandomSampler)}


class Loader(NamedTuple):
    name: str
    line: str  # Of the program's own code, where it was first read.
    dataset: Any
    sampler: Any
    batches: Iterator[Any]  # The indices that it has still to give.


def _bytes_of(leaf: Any) -> bytes:
    if is_dense(leaf):
        return _recorder.bytes_of(leaf)
    return repr(leaf).encode() if is_plain(leaf) or isinstance(leaf, list | tuple) else bytes(leaf.tobytes())


def _digests(sample: Any) -> list[int]:
    """Of the largest field and of the others, in 48 bits each, so that they are exact in a float64."""
    fields = [_bytes_of(leaf) for leaf in leaves_of(sample).values()]
    largest = fields.pop(fields.index(max(fields, key=len)))
    return [
        int.from_bytes(hashlib.blake2b(data, digest_size=6).digest(), "big") for data in (largest, b"".join(fields))
    ]


def _indices_of(sampler: Any) -> list[int]:
    """Empty for a sampler that may not be asked again."""
    # Accelerate's classes deal out a BatchSampler's batches, and seed a RandomSampler.
    is_shard = type(sampler).__name__ == "BatchSamplerShard"
    inner = getattr(sampler.batch_sampler, "sampler", None) if is_shard else sampler
    is_known = getattr(type(inner), "__iter__", None) in _SAMPLERS or type(inner).__name__ == "SeedableRandomSampler"
    if inner is None or not is_known or getattr(inner, "replacement", False) or len(inner) > MAX_EPOCH:
        return []
    torch.default_generator.manual_seed(0)
    # A shard's last batch is filled up with samples that other ranks have too.
    return [int(index) for index in (itertools.chain(*list(sampler)[:-1]) if is_shard else sampler)]


def _rest_of_epoch(batches: Iterator[Any]) -> list[int]:
    """What any sampler has still to give, but for its last batch, which may be filled up."""
    rest = list(itertools.islice(batches, MAX_SAMPLES))[:-1]
    return [index for batch in rest for index in map(operator.index, batch)]


def _read(dataset: Any, index: int) -> list[int]:
    """All ranks augment a sample alike."""
    torch.default_generator.manual_seed(0)
    random.seed(0)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(0)
    return _digests(dataset[index])


def _scan(dataset: Any, indices: list[int]) -> list[list[int]]:
    while type(dataset) is Subset:
        indices, dataset = [int(dataset.indices[index]) for index in indices], dataset.dataset
    deadline = time.monotonic() + MAX_SECONDS
    # All ranks begin with the lowest indices, where an overlap shows at once.
    lowest = sorted(indices)[:MAX_SAMPLES]
    rows = [_read(dataset, index) for index in itertools.takewhile(lambda _: time.monotonic() < deadline, lowest)]
    # A dataset with a generator of its own gives other samples each time, so they say nothing of the epoch.
    is_repeatable = all(_read(dataset, index) == row for index, row in zip(lowest, rows[:READ_TWICE], strict=False))
    return rows if is_repeatable else []


def record_epoch(trace: Trace, loader: Loader) -> None:
    """An empty record still tells that the loader was trained on."""
    rows: list[list[int]] = []
    with contextlib.suppress(Exception):
        # A one-rank run may go on after its recording, so its sampler must not be used up.
        may_use_up = trace.world > 1 and not isinstance(loader.dataset, IterableDataset)
        indices = _indices_of(loader.sampler) or (_rest_of_epoch(loader.batches) if may_use_up else [])
        rows = _scan(loader.dataset, indices)
    digests = torch.tensor(rows, dtype=torch.int64, device="cpu").view(-1, 2)
    trace.record_for_rules("epoch", -1, loader.name, -1, loader.line, _recorder.LocalTensor(digests))
