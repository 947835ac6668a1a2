"""Fixtures that describe a rank. A rank runs one test, so they have session scope and suit fixtures of any scope."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from rankwise._pytest.marker import Job

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

RANK_AND_JOB = pytest.StashKey[tuple[int, Job]]()


def _rank_and_job(request: pytest.FixtureRequest) -> tuple[int, Job]:
    if RANK_AND_JOB not in request.config.stash:
        advice = "mark the test with @pytest.mark.ranks(N), or define a fixture of that name"
        pytest.fail(f"the fixture {request.fixturename!r} exists only on the ranks of a test; {advice}", pytrace=False)
    return request.config.stash[RANK_AND_JOB]


def _default_group(request: pytest.FixtureRequest) -> ProcessGroup:
    _rank_and_job(request)
    import torch.distributed as dist

    if dist.group.WORLD is None:
        advice = "with init=False, call init_process_group first, in a fixture that comes before it"
        pytest.fail(f"the fixture {request.fixturename!r} needs the default process group; {advice}", pytrace=False)
    return dist.group.WORLD


@pytest.fixture(scope="session")
def rank(request: pytest.FixtureRequest) -> int:
    """This process's rank in a test marked `ranks`."""
    return _rank_and_job(request)[0]


@pytest.fixture(scope="session")
def world_size(request: pytest.FixtureRequest) -> int:
    """The number of ranks of a test marked `ranks`."""
    return _rank_and_job(request)[1].world_size


@pytest.fixture(scope="session")
def device(request: pytest.FixtureRequest) -> torch.device:
    """This rank's device in a test marked `ranks`."""
    rank, job = _rank_and_job(request)
    import torch

    from rankwise._pytest.devices import index_of

    return torch.device("cpu") if job.device == "cpu" else torch.device(job.device, index_of(job, rank))


@pytest.fixture(scope="session")
def group(request: pytest.FixtureRequest) -> ProcessGroup:
    """The default process group of a test marked `ranks`."""
    return _default_group(request)


@pytest.fixture(scope="session")
def mesh(request: pytest.FixtureRequest) -> DeviceMesh:
    """A DeviceMesh of all ranks of a test marked `ranks`, shaped as the marker's `mesh` says."""
    _default_group(request)
    from torch.distributed.device_mesh import init_device_mesh

    job = _rank_and_job(request)[1]
    return init_device_mesh(job.device, job.mesh_shape, mesh_dim_names=job.mesh_names)
