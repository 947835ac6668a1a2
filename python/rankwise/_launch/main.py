"""What the `rankwise` command starts: `record PROGRAM…`, or `serve PROGRAM… SOCKET` to fork the ranks of a check.

`index INDEX SPILL FILE…` opens pickled checkpoints for `rankwise diff`. `torch-mismatch PREFIX` prints why
the modules that link LibTorch cannot be loaded, if they cannot. `count KIND` prints the ranks that torchrun would start
for a kind of device. `flight-records FILE…` prints dumps of the Flight Recorder as JSON, for `rankwise triage`.
"""

import os
import sys

from rankwise._launch import program

NOTHING_PRELOADED = "RANKWISE_NOTHING_PRELOADED"


def serve(first_command: list[str], socket_fd: int) -> None:
    from rankwise._launch import fork_server, preload

    environment = dict(os.environ)
    program.hook_torch()
    if not os.environ.pop(NOTHING_PRELOADED, None):
        with preload.leaving_no_files(), preload.starting_no_driver():
            preload.preload(first_command)
        if preload.has_started_driver():
            os.execve(sys.executable, sys.orig_argv, environment | {NOTHING_PRELOADED: "1"})
    command, _ = fork_server.serve(socket_fd)
    program.run(command)


def count_devices(kind: str) -> int:
    import torch

    if kind in ("gpu", "xpu"):
        return int((torch.cuda if kind == "gpu" else torch.xpu).device_count())
    return (torch.accelerator.device_count() if kind == "auto" else 0) or len(os.sched_getaffinity(0))


def main() -> None:
    if sys.argv[1] == "serve":
        serve(sys.argv[2:-1], int(sys.argv[-1]))
    elif sys.argv[1] == "index":
        from rankwise._tensor_io import checkpoint

        checkpoint.write_index(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
        os._exit(0)  # Unloading PyTorch takes longer than most comparisons.
    elif sys.argv[1] == "torch-mismatch":
        from rankwise import _build

        if reason := _build.installed_mismatch():
            print(sys.argv[2] + reason, end="")
    elif sys.argv[1] == "count":
        print(f"\n{count_devices(sys.argv[2])}", end="")
    elif sys.argv[1] == "flight-records":
        from rankwise._failure import flight_records

        flight_records.print_as_json(sys.argv[2:])
    else:
        program.run(sys.argv[2:])
