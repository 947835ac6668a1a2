"""What the `rankwise` command starts: `record PROGRAM…`, or `serve PROGRAM… SOCKET` to fork the ranks of a check.

`index INDEX SPILL FILE…` opens pickled checkpoints for `rankwise diff`. `torch-mismatch PREFIX` prints why
the modules that link LibTorch cannot be loaded, if they cannot.
"""

import os
import sys

from rankwise._launch import program


def serve(first_command: list[str], socket_fd: int) -> None:
    from rankwise._launch import fork_server, preload

    program.hook_torch()
    with preload.leaving_no_files():
        preload.preload(first_command)
    command, _ = fork_server.serve(socket_fd)
    program.run(command)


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
    else:
        program.run(sys.argv[2:])
