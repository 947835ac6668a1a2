"""What the watcher of collectives asks Python: where the program is, and who belongs to a group."""

import dis
import os
import sys
import sysconfig
import threading
import traceback
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.distributed import distributed_c10d

from rankwise._record.patching import never_compiled

LIBRARIES = tuple(os.path.join(os.path.dirname(path), "") for path in (torch.__file__, os.path.dirname(__file__)))
STANDARD_LIBRARY = (os.path.join(sysconfig.get_path("stdlib"), ""), os.path.join(os.path.dirname(os.__file__), ""))
CONTROL_FLOW = (StopIteration, StopAsyncIteration, GeneratorExit, SystemExit)
LONGEST_MESSAGE = 500


class Job(NamedTuple):
    """Identifies one default group. It is the same on all of the group's ranks."""

    store: str
    name: str
    epoch: int


class Membership(NamedTuple):
    rank: int
    world: int
    job: str
    name: str
    epoch: int
    members: list[int]
    backends: dict[str, str]


job: Job | None = None


def join(store: Any, rank: int, world: int) -> None:
    """Learn the job of a default group that meets at `store`, without waiting for any other rank.

    The store's address cannot name the job: hosts spell it differently, and successive groups reuse it.
    """
    global job
    # torchrun's store outlives a restart, which not every rank may have reached. Hosts count restarts separately.
    on_one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(world)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") if on_one_host else "0"
    key = f"rankwise/{attempt}/{world}"
    try:
        token = store.compare_set(key, "", os.urandom(8).hex()).decode()
        epoch = store.add(f"{key}/{rank}", 1) - 1
    except RuntimeError:  # MPI has no store, and a store that is lost will fail the program next.
        token, epoch = key, job.epoch + 1 if job else 0
    job = Job(token, job.name if job and job.store == token else f"{token}/{epoch}", epoch)


def leave() -> None:
    global job
    job = None


@never_compiled
def membership(group_id: int) -> Membership | None:
    """Describe a group. One that torch.distributed did not make gives None, since its ranks have no global numbers."""
    world: Any = distributed_c10d._world
    for group, ranks in list(world.pg_group_ranks.items()):
        if job is None or not isinstance(group, distributed_c10d.ProcessGroup) or id_of(group) != group_id:
            continue
        backends = {
            pair.partition(":")[0]: pair.partition(":")[2] for pair in world.pg_backend_config[group].split(",")
        }
        rank, size = world.default_pg.rank(), world.default_pg.size()
        if "fake" not in backends.values() and rank in ranks and 0 <= rank < size:
            members = sorted(ranks, key=ranks.get)
            return Membership(rank, size, job.name, world.pg_names[group], job.epoch, members, backends)
    return None


def id_of(group: Any) -> int:
    return int(group._id())


@never_compiled
def own_path(file: str) -> str | None:
    """The path to show for one of the program's own files. None for a file of PyTorch, Rankwise or Python."""
    if file.startswith("<"):
        return file if file in ("<string>", "<stdin>") else None
    is_standard = file.startswith(STANDARD_LIBRARY) and "-packages/" not in file
    if is_standard or file.startswith(LIBRARIES) or "/torchinductor_" in file:
        return None
    try:
        return os.path.abspath(file).removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:
        return file


@never_compiled
def caller_of_backward() -> FrameType | None:
    """An accelerator's backward pass runs on a thread of its own, while the program's thread waits for it."""
    if torch._C._current_graph_task_id() == -1:
        return None
    return sys._current_frames().get(threading.main_thread().ident or 0)


@never_compiled
def describe_exception(error: BaseException) -> tuple[str, str]:
    """The exception's type and first line, and where it was raised."""
    if isinstance(error, CONTROL_FLOW):
        return "", ""
    try:
        message = str(error).strip().partition("\n")[0][:LONGEST_MESSAGE]
    except Exception:
        message = ""
    where = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if path := own_path(frame.f_code.co_filename):
            where = f"{path}:{line} in {frame.f_code.co_name}"
    return type(error).__name__ + (f": {message}" if message else ""), where


@never_compiled
def is_listing(frame: FrameType) -> bool:
    """Whether the call that `frame` is making is that of a method `tolist`, which takes no arguments."""
    name = None
    if "tolist" in frame.f_code.co_names:
        for instruction in dis.get_instructions(frame.f_code):
            if instruction.offset < frame.f_lasti and instruction.opname.startswith("LOAD_"):
                name = instruction.argval
    return name == "tolist"
