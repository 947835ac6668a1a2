"""Check that a job's devices exist, and select each rank's device and backend."""

import os
import warnings
from multiprocessing.connection import Pipe

import torch
import torch.distributed as dist

from rankwise._launch import shared_gpus
from rankwise._launcher import Error, remove_openmp_registration
from rankwise._pytest.marker import Job

UNKNOWN = -1
INITIALISED_TOO_EARLY = (
    "{0} was initialised while the tests were collected, so no fork can use it. Move that work into a test or a "
    "fixture. In place of skipif(not torch.{0}.is_available()), give the marker devices={0!r}"
)


def _count_here(kind: str) -> int | str:
    try:
        torch.device(kind)
    except RuntimeError:
        return UNKNOWN
    if (module := getattr(torch, kind, None)) is None or not hasattr(module, "device_count"):
        return 0
    if getattr(module, "_is_in_bad_fork", bool)():
        return INITIALISED_TOO_EARLY.format(kind)
    return int(module.device_count()) if getattr(module, "is_available", lambda: True)() else 0


def _count(kind: str) -> int | str:
    """The number of devices, or an error. Counts in a fork, because that may start a driver which forks cannot use."""
    receiver, sender = Pipe(duplex=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if (pid := os.fork()) == 0:
            try:
                sender.send(_count_here(kind))
            except Exception as error:
                sender.send(f"counting the {kind} devices raised {error!r}")
            finally:
                os._exit(0)
    sender.close()
    with receiver:
        try:
            count: int | str = receiver.recv()
        except EOFError:
            count = f"counting the {kind} devices crashed"
    os.waitpid(pid, 0)
    remove_openmp_registration(pid)
    return count


def skip_reason(job: Job, counts: dict[str, int | str]) -> str | None:
    """The reason to skip the job, if there is one. `counts` is the caller's cache."""
    if job.device == "cpu":
        return None
    if job.device not in counts:
        counts[job.device] = _count(job.device)
    count = counts[job.device]
    if isinstance(count, str):
        raise Error(count)
    if count == UNKNOWN:
        reason = f"PyTorch knows no device type {job.device!r} here"
        if job.is_device_optional:
            return reason
        raise Error(f"{reason}; check its spelling, or import the package that adds it in conftest.py")
    if count < job.world_size and not (count > 0 and job.device == "cuda"):
        return f"needs {job.world_size} {job.device} device{'s' * (job.world_size > 1)}, and this machine has {count}"
    return None


def index_of(job: Job, rank: int) -> int:
    return rank % torch.cuda.device_count() if job.device == "cuda" else rank


def select(job: Job, rank: int) -> None:
    if job.device == "cuda" and torch.cuda.device_count() < job.world_size:
        shared_gpus.pose_as_own_host()
    if job.device != "cpu" and (set_device := getattr(getattr(torch, job.device), "set_device", None)):
        set_device(index_of(job, rank))


def backend_of(job: Job) -> str:
    if backend := job.backend or dist.Backend.default_device_backend_map.get(job.device):
        return backend
    raise ValueError(f"no backend is registered for {job.device!r} devices; give the marker backend=")
