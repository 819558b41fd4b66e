"""`medseg`, with a callback in which the first process waits for a signal, so that a test can interrupt it.

PAUSE_AT has the step whose callback waits, counted from this start, for each time that Slurm starts the job.
The other process cannot go on alone.
"""

import functools
import itertools
import os
import socket
from pathlib import Path
from signal import set_wakeup_fd

import medseg_jax
from medseg_jax import cli
from medseg_jax.runtime import process

START = int(os.environ.get("SLURM_RESTART_COUNT", 0))
_steps = itertools.count(1)


def await_signal(_):
    import jax

    if jax.process_index() or [str(next(_steps))] != os.environ["PAUSE_AT"].split()[START : START + 1]:
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    set_wakeup_fd(writer.fileno())
    Path(f"paused-{START}-{os.getpid()}").touch()
    reader.recv(1)
    set_wakeup_fd(-1)


if __name__ == "__main__":
    process.configure()  # Before JAX is imported.
    medseg_jax.train = functools.partial(medseg_jax.train, on_step=await_signal)
    cli.main()
