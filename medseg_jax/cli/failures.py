"""What the command says when it cannot go on."""

import errno
import sys
import traceback
from typing import NoReturn

import jax

from conversion import ConversionError
from medseg_jax import cluster
from medseg_jax.errors import Interrupted, UserError

_OUT_OF_MEMORY = (
    "The device ran out of memory ({detail}). These --set options need less, and a run resumes with any of "
    "them: a lower train.micro_batch_size, model.remat=true, or, on several devices, train.sharding=full. "
    "A new run can also lower train.batch_size or model.image_size."
)
_BUCKET_REFUSED = (
    "A request to the bucket failed ({detail}). If this machine has no credentials, run "
    "`gcloud auth application-default login`. Then run the command again."
)
_LOST_PROCESS = (
    "This process lost its connection to another of the job ({detail}). What was saved is intact. "
    "Run the same command to go on."
)


def exit_after(error: BaseException) -> NoReturn:
    if isinstance(error, Interrupted):  # All processes are here, and can shut down in order.
        if cluster.is_leader():
            print(error, file=sys.stderr)
        sys.exit(128 + error.signal_number)
    status = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1
    if message := explain(error):
        print(f"Error: {message}", file=sys.stderr)
    elif not cluster.is_shared():
        raise error
    elif not isinstance(error, SystemExit):
        traceback.print_exception(error)
    cluster.leave(status)
    sys.exit(status)


def explain(error: BaseException) -> str | None:
    """The cause and the remedy, unless the error is a fault of this program."""
    detail = str(error).partition("\n")[0][:200].rstrip(".")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        place = f" that holds {error.filename}" if error.filename else ""
        return f"The disk{place} is full. What was saved is intact. Free space and run the command again."
    if isinstance(error, UserError | ConversionError | OSError):
        return str(error)
    if type(error).__module__ == "gcsfs.retry":  # By name: importing it takes a second.
        return _BUCKET_REFUSED.format(detail=detail)
    # Eager operations report the runtime's errors as ValueError.
    if isinstance(error, jax.errors.JaxRuntimeError | ValueError):
        if "RESOURCE_EXHAUSTED" in detail or "Out of memory" in detail:
            return _OUT_OF_MEMORY.format(detail=detail)
        if cluster.is_shared() and any(sign in detail for sign in ("Gloo", "NCCL", "UNAVAILABLE")):
            return _LOST_PROCESS.format(detail=detail)
    return None
