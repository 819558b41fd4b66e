"""`medseg`, but it waits for a signal before one step, so that a test can interrupt it there.

PAUSE_AT has that step, counted from this start, for each time that Slurm starts the job.
"""

import os
import socket
from pathlib import Path
from signal import set_wakeup_fd

import pytest

from medseg_jax import cli
from medseg_jax.runtime import process


def await_signal(_):
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    set_wakeup_fd(writer.fileno())
    Path(f"paused-{start}-{os.getpid()}").touch()
    reader.recv(1)
    set_wakeup_fd(-1)


if __name__ == "__main__":
    process.configure()
    from tests.medseg_jax.runs import before_step

    start = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    for step in os.environ["PAUSE_AT"].split()[start : start + 1]:
        before_step(pytest.MonkeyPatch(), int(step), await_signal)
    cli.main()
