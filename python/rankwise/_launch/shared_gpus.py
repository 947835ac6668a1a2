"""Let several ranks use one GPU."""

import os

import torch


def count_gpus() -> int:
    """The visible NVIDIA GPUs, counted without starting the driver, which no later fork could use."""
    return max(0, torch.cuda._device_count_nvml()) if torch.version.cuda else 0


def pose_as_own_host(all_ranks_do: bool = True) -> None:
    """NCCL refuses two ranks of one host on one GPU. Between hosts it compares no GPUs, and uses the network."""
    os.environ["NCCL_HOSTID"] = f"rankwise-{os.getpid()}"
    if all_ranks_do:  # They must agree on the network.
        os.environ.update(NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
