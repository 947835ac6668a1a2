"""More ranks than GPUs: the program is shown a GPU for each rank, and its indices wrap around the real ones."""

import inspect
import multiprocessing
import os
import re
import sys
from typing import Any

import torch
import torch.distributed as dist

from rankwise._launch import shared_gpus
from rankwise._record.devices import mapping
from rankwise._record.devices.mapping import map_arguments, mapped
from rankwise._record.patching import replaces

# The sizes of a job on this host and in all, as torchrun and Open MPI give them.
SIZES = (("LOCAL_WORLD_SIZE", "WORLD_SIZE"), ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"))
# PyTorch must know the real number of devices, except where it takes that for the number of ranks on a host.
LAYOUT_FUNCTIONS = ("_init_process_group_state_for_hybrid_shard", "new_subgroups")


def gpus_wanted() -> int:
    """As far as this process can tell. A spawned one knows only its number, which multiprocessing puts in its name."""
    for local, whole in SIZES:
        if local in os.environ:
            return int(os.environ[local]) if os.environ[local] == os.environ.get(whole) else 0
    number = re.search(r"Process-(\d+)$", multiprocessing.current_process().name)
    return int(number[1]) if number and "--multiprocessing-fork" in sys.orig_argv else 0


def gpus_to_share(wanted: int) -> int:
    """The number of GPUs if there are some but too few, and otherwise 0."""
    visible = shared_gpus.count_gpus() if wanted > 1 else 0
    if not 0 < visible < wanted:
        return 0
    is_narrowed = os.environ.get("CUDA_VISIBLE_DEVICES", "") != os.environ.get("RANKWISE_VISIBLE_DEVICES")
    return 0 if is_narrowed and torch.cuda._raw_device_count_nvml() >= wanted else visible


def _map_device_functions() -> None:
    for owner in (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.accelerator):
        for name, function in list(vars(owner).items()):
            if inspect.isfunction(function) and not name.startswith("_"):
                names = inspect.signature(function).parameters.keys() & {"device", "device_index", "peer_device"}
                if names:
                    map_arguments(owner, name, **dict.fromkeys(names, mapped))
    for context in (torch.cuda.device, torch.accelerator.device_index):
        map_arguments(context, "__init__", device=mapped)


def _show_count(owner: Any, shown: int) -> None:
    count = owner.device_count

    @replaces(owner, "device_count")
    def counted() -> int:
        is_shown = mapping.called_by_program() or sys._getframe(1).f_code.co_name in LAYOUT_FUNCTIONS
        return shown if is_shown else int(count())


def note_use(device: torch.device) -> None:
    """A program that stays on the CPU shares nothing."""
    if mapping.real_gpus and device.type == "cuda":
        mapping.note("shared_devices", f"{mapping.real_gpus} GPU{'s' * (mapping.real_gpus > 1)}")


def install(shown: int) -> None:
    """`mapping.real_gpus` must be set."""
    shared_gpus.pose_as_own_host(all_ranks_do=any(local in os.environ for local, _ in SIZES))
    _map_device_functions()
    for owner in (torch.cuda, torch.accelerator):
        _show_count(owner, shown)
    map_arguments(dist.distributed_c10d, "barrier", device_ids=lambda ids: ids and [mapped(each) for each in ids])
    dist.barrier = dist.distributed_c10d.barrier
