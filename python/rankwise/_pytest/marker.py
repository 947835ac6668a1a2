"""The marker `ranks` and its options: which jobs a test stands for."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pytest

SIGNATURE = "ranks(*counts, devices=None, backend=None, mesh=None, timeout=None, watch=None, init=True)"
KEYWORDS = ("devices", "backend", "mesh", "timeout", "watch", "init")
PARAMETER = "_ranks"


class Job(NamedTuple):
    """One run of a test."""

    world_size: int
    device: str
    is_device_optional: bool  # The marker names the device, so a missing package means a skip, not an error.
    backend: str | None
    mesh_shape: tuple[int, ...]
    mesh_names: tuple[str, ...] | None
    timeout: float
    watch: bool
    init: bool


class BadMarker(ValueError):
    pass


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("rankwise")
    devices = "device types, separated by commas, for the multi-rank tests that name none (default: cpu)"
    timeout = "seconds after which a multi-rank test counts as hung; 0 waits for ever (default: 300)"
    watch = "check the data of the multi-rank tests' collectives, and look for races"
    group.addoption("--rankwise-devices", metavar="TYPES", help=devices)
    group.addoption("--rankwise-timeout", metavar="SECONDS", help=timeout)
    group.addoption("--rankwise-watch", action="store_true", help=watch)
    parser.addini("rankwise_devices", devices, default="cpu")
    parser.addini("rankwise_timeout", timeout, default="300")
    parser.addini("rankwise_watch", watch, type="bool", default=False)


def _setting(config: pytest.Config, name: str) -> Any:
    return config.getoption(f"rankwise_{name}") or config.getini(f"rankwise_{name}")


def is_watching(config: pytest.Config) -> bool:
    return bool(_setting(config, "watch"))


def _devices(given: object) -> list[str]:
    names = given.replace(",", " ").split() if isinstance(given, str) else given
    if not isinstance(names, Sequence) or not names or not all(isinstance(n, str) and n.isidentifier() for n in names):
        raise BadMarker(f"devices must be device types such as 'cpu' or 'cuda', without an index; got {given!r}")
    return list(dict.fromkeys(names))


def _seconds(given: Any) -> float:
    try:
        seconds = float(given)
    except (TypeError, ValueError):
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise BadMarker(f"timeout must be a number of seconds, or 0 for none; got {given!r}")
    return seconds


def _mesh(given: object, world_size: int) -> tuple[tuple[int, ...], tuple[str, ...] | None]:
    if given is None:
        return (world_size,), None
    sizes = list(given.values()) if isinstance(given, Mapping) else given
    if not isinstance(sizes, Sequence) or not sizes or not all(type(s) is int and (s > 0 or s == -1) for s in sizes):
        raise BadMarker(f"mesh must be sizes such as (2, 2) or {{'dp': -1, 'tp': 2}}; got {given!r}")
    shape = tuple(world_size // abs(math.prod(sizes)) if size == -1 else size for size in sizes)
    if math.prod(shape) != world_size or sizes.count(-1) > 1:
        raise BadMarker(
            f"mesh={given!r} does not fit {world_size} ranks: the sizes must multiply to that, and one may be -1"
        )
    return shape, tuple(given) if isinstance(given, Mapping) else None


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{SIGNATURE}: run the test on that many processes, as one process group")
    for name, parse in (("devices", _devices), ("timeout", _seconds)):
        try:
            parse(_setting(config, name))
        except BadMarker as error:
            raise pytest.UsageError(f"--rankwise-{name} or rankwise_{name}: {error}") from None


def _jobs(mark: pytest.Mark, config: pytest.Config) -> list[Job]:
    if not mark.args or not all(type(count) is int and count > 0 for count in mark.args):
        raise BadMarker(f"give one or more numbers of ranks, as in ranks(4) or ranks(1, 2, 4); got {mark.args!r}")
    if unknown := [name for name in mark.kwargs if name not in KEYWORDS]:
        raise BadMarker(f"there is no argument {unknown[0]!r}; the marker is {SIGNATURE}")
    given = {name: value for name, value in mark.kwargs.items() if value is not None}
    return [
        Job(
            count,
            device,
            "devices" in given,
            given.get("backend"),
            *_mesh(given.get("mesh"), count),
            _seconds(given.get("timeout", _setting(config, "timeout"))),
            bool(given.get("watch", _setting(config, "watch"))),
            bool(given.get("init", True)),
        )
        for device in _devices(given.get("devices", _setting(config, "devices")))
        for count in dict.fromkeys(mark.args)
    ]


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if (mark := metafunc.definition.get_closest_marker("ranks")) is None:
        return
    try:
        jobs = _jobs(mark, metafunc.config)
    except BadMarker:
        return  # The test's set-up reports the error, so that the other tests of the file still run.
    shows_device = any(job.device != "cpu" for job in jobs)
    shows_count = len({job.world_size for job in jobs}) > 1
    if shows_device or shows_count:
        ids = ["-".join([job.device] * shows_device + [f"ranks{job.world_size}"] * shows_count) for job in jobs]
        metafunc.fixturenames.append(PARAMETER)
        metafunc.parametrize(PARAMETER, jobs, ids=ids)


def jobs_of(item: pytest.Item) -> list[Job]:
    """One job, or several to run in turn where pytest cannot parametrise, as in a TestCase. Raises BadMarker."""
    if hasattr(item, "callspec") and PARAMETER in item.callspec.params:
        return [item.callspec.params[PARAMETER]]
    mark = item.get_closest_marker("ranks")
    return _jobs(mark, item.config) if mark else []


def given_options(config: pytest.Config) -> list[str]:
    """The command-line options that are needed to run a test again in the same way."""
    values = {name: config.getoption(f"rankwise_{name}") for name in ("devices", "timeout")}
    options = [f"--rankwise-{name}={value}" for name, value in values.items() if value]
    return options + ["--rankwise-watch"] * config.getoption("rankwise_watch")
