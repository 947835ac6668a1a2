"""Streams and events for a CPU, where all work is complete when its call returns."""

import time
from typing import Any

import torch

# Programs divide by elapsed times.
SHORTEST_MILLISECONDS = 1e-3


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._seconds = 0.0

    def record(self, stream: Any = None) -> None:
        if not torch.compiler.is_compiling():
            self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        return max(1000 * (end_event._seconds - self._seconds), SHORTEST_MILLISECONDS)

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        pass


class Stream:
    device = torch.device("cpu")
    cuda_stream = stream_id = device_index = priority = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._outer: list[Stream] = []

    def __enter__(self) -> "Stream":
        self._outer.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *_: object) -> None:
        set_stream(self._outer.pop())

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def wait_event(self, event: Any) -> None:
        pass

    def wait_stream(self, stream: Any) -> None:
        pass

    def synchronize(self) -> None:
        pass


_default = _current = Stream()


def default_stream(device: Any = None) -> Stream:
    return _default


def current_stream(device: Any = None) -> Stream:
    return _current


def set_stream(stream: Stream | None) -> None:
    global _current
    _current = stream or _current


class StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream
        self._outer = _current

    def __enter__(self) -> None:
        self._outer = _current
        set_stream(self.stream)

    def __exit__(self, *_: object) -> None:
        set_stream(self._outer)
