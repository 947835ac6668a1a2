"""The loop of a fork server, for `rankwise check` and the pytest plugin. See src/process/fork_server.hpp."""

import gc
import os
import sys
from collections.abc import Callable

from rankwise import _launcher


def serve(socket_fd: int, prepare: Callable[[list[str]], str | None] = lambda _: None) -> tuple[list[str], int]:
    """Return only in a freshly forked rank, with its job's command and its rank number.

    `prepare` gets each command before the fork, and may return a reason to refuse the job.
    """
    receiver = _launcher.JobReceiver(socket_fd)
    while (words := receiver.receive()) is not None:
        command = [os.fsdecode(word) for word in words]
        if (reason := prepare(command)) is not None:
            receiver.refuse(reason.encode(errors="backslashreplace"))
            continue
        # Keeps each rank's first garbage collection from touching, and so copying, every page of the imported modules.
        gc.freeze()
        sys.stdout.flush()
        if (rank := receiver.fork_ranks()) is not None:
            # os.environ is a copy that was made at start-up, and the supervisor has changed the real one since.
            entries = [entry.partition(b"=") for entry in _launcher.environment()]
            os.environb.clear()
            os.environb.update({name: value for name, _, value in entries if name})
            return command, rank
    os._exit(0)
