"""What the `rankwise` command starts: `record PROGRAM…`, or `serve PROGRAM… SOCKET` to fork the ranks of a check.

`index INDEX SPILL FILE…` opens pickled checkpoints for `rankwise diff`. `obstacle PREFIX` prints why
the modules that link LibTorch cannot be loaded, if so.
"""

import gc
import os
import sys

from rankwise._launch import program


def serve(first_command: list[str], socket_fd: int) -> None:
    from rankwise import _launcher
    from rankwise._launch import preload

    program.hook_torch()
    with preload.leaving_no_files():
        preload.preload(first_command)
    # Otherwise each rank's first collection would touch, and so copy, every page of the imported modules.
    gc.freeze()
    sys.stdout.flush()
    command = _launcher.serve_jobs(socket_fd)
    if command is None:
        os._exit(0)
    entries = [entry.partition(b"=") for entry in _launcher.environment()]
    os.environb.clear()
    os.environb.update({name: value for name, _, value in entries if name})
    program.run([os.fsdecode(word) for word in command])


def main() -> None:
    if sys.argv[1] == "serve":
        serve(sys.argv[2:-1], int(sys.argv[-1]))
    elif sys.argv[1] == "index":
        from rankwise._tensor_io import checkpoint

        checkpoint.write_index(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
        os._exit(0)  # Unloading PyTorch takes longer than most comparisons.
    elif sys.argv[1] == "obstacle":
        from rankwise import _build

        if obstacle := _build.obstacle():
            print(sys.argv[2] + obstacle, end="")
    else:
        program.run(sys.argv[2:])
