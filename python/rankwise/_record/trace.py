"""This rank's end of the trace."""

import contextlib
import json
import multiprocessing
import os
import sys
from collections.abc import Iterator
from datetime import timedelta
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor

from rankwise._failure.failure_log import LAUNCHERS
from rankwise._linked import _recorder, _watcher
from rankwise._record.settings import Settings
from rankwise._record.tensors import Fields, outside_transforms

# How long a rank that has finished waits for the others. It is below the launcher's default for a hang.
PATIENCE = timedelta(seconds=100)


def _in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_world() -> tuple[int, int]:
    if _in_group():
        return dist.get_rank(), dist.get_world_size()
    for rank, world in LAUNCHERS.items():
        if rank in os.environ and world in os.environ:
            return int(os.environ[rank]), int(os.environ[world])
    return 0, 1


def _has_compiled() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo is not None and dynamo.counters["stats"]["unique_graphs"] > 0


def _leave(status: int) -> NoReturn:
    """End at once. The program's own clean-up would save a half-trained model, or wait for peers that are gone."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    for worker in multiprocessing.active_children():
        worker.terminate()
    os._exit(status)


def _meet(rank: int, world: int) -> None:
    """Wait for the others, who may still be reading from this rank. The store adds no collective to any group."""
    with contextlib.suppress(RuntimeError):
        store = dist.distributed_c10d._get_default_store()
        for stage in ("rankwise/done", "rankwise/leaving"):
            if store.add(stage, 1) == world:
                store.set(f"{stage}/all", "")
            # Rank 0 may host the store, so it leaves last.
            if stage == "rankwise/done" or rank == 0:
                store.wait([f"{stage}/all"], PATIENCE)


class Trace:
    """Opens the rank's log at the first event, when the process knows its rank."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.round = 0
        self.step = 0
        self.rank, self.world = 0, 1
        self.ended = False
        # The trace has ended, and the program goes on only to show whether it has finished training.
        self.is_looking_ahead = False
        self._recorder: _recorder.Recorder | None = None
        self._facts: dict[str, str] = {}
        self._unchecked: set[tuple[str, str]] = set()
        if settings.noise_seed:
            _recorder.add_norm_noise(settings.norm_error)

    @property
    def is_open(self) -> bool:
        return self._recorder is not None

    @contextlib.contextmanager
    def _writing(self) -> Iterator[_recorder.Recorder]:
        # A failure is not raised: the program might catch it and carry on with a hole in its trace.
        try:
            if self._recorder is None:
                self.rank, self.world = rank_and_world()
                settings = self.settings
                self._recorder = _recorder.Recorder(
                    settings.out, self.rank, self.world, settings.neighbours, settings.baseline, settings.scouting
                )
                for name, detail in self._facts.items():
                    self.event("fact", name=name, detail=detail)
            yield self._recorder
        except _recorder.Error as error:
            print(f"\nrankwise: {error}", file=sys.stderr)
            _leave(_recorder.FAILED)

    def event(self, kind: str, /, **fields: Any) -> None:
        if self.is_looking_ahead:
            return
        with self._writing() as recorder:
            recorder.add_event(json.dumps({"event": kind, "round": self.round, **fields}))

    def tensor(self, key: str, data: Tensor, placement: Fields | None = None, **fields: Any) -> bool:
        """Returns whether `key` is new or has changed."""
        if self.is_looking_ahead:
            return False
        if placement is not None:
            fields["placement"] = placement
        with self._writing() as recorder, _watcher.Unseen(), outside_transforms():
            return recorder.add_tensor(key, json.dumps({"round": self.round, **fields}), data)

    def notice(self, name: str, detail: str = "") -> None:
        if name not in self._facts:
            self._facts[name] = detail
            if self.is_open:
                self.event("fact", name=name, detail=detail)

    def unchecked(self, name: str, why: str, trained: bool = False) -> None:
        """Something that is left out of the trace. A `trained` parameter rules out a pass."""
        if (name, why) not in self._unchecked:
            self._unchecked.add((name, why))
            self.event("unchecked", name=name, why=why, trained=trained)

    def next_round(self) -> None:
        self.round += 1
        _recorder.forget_clipping()

    def watch_clipping(self, is_on: bool) -> None:
        _recorder.disable_clipping(self.round == self.settings.unclipped_round)
        _recorder.watch_clipping(is_on and not self.settings.scouting and not self.ended)

    def require_space(self, size: int) -> None:
        with self._writing() as recorder:
            recorder.require_space(size)

    def wants(self, name: str) -> bool:
        """A pattern selects the modules and parameters that it matches, and all below them."""

        def matches(patterns: list[str]) -> bool:
            return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)

        return (not self.settings.include or matches(self.settings.include)) and not matches(self.settings.exclude)

    def perturb(self, data: Tensor, precision: str, key: str) -> None:
        settings = self.settings
        with outside_transforms():
            _recorder.perturb(data, precision, f"{self.round}/{key}", settings.noise_seed, settings.noise_units)

    def end(self, stopped: bool) -> None:
        self.watch_clipping(False)
        if self.is_open and not self.ended:
            if _has_compiled():
                self.notice("compiled")
            if _recorder.has_seen_clamp():
                self.notice("clamped")
            if error := _recorder.norm_error():
                self.notice("norm_error", repr(error))
            self.event("end", stopped=stopped)
        self.ended = True

    def end_steps(self) -> None:
        """The last step has been recorded."""
        if self.is_looking_ahead or not self.settings.looks_ahead or self.world > 1:
            self.stop()
        self.end(stopped=True)
        self.is_looking_ahead = True

    def stop_if_looking_ahead(self) -> None:
        if self.is_looking_ahead:
            self.stop()

    def stop(self) -> NoReturn:
        self.end(stopped=True)
        if _in_group() and self.world > 1:
            _meet(self.rank, self.world)
        # A parent that spawned its ranks would go on to wait for results that will never come.
        if self.settings.spawns and self.rank == 0:
            Path(self.settings.out, "evidence", "end").touch()
        _leave(0)
