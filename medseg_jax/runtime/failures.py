"""What becomes of an error on its way out of a public function or a command."""

import contextlib
import errno
import sys
import traceback
from collections.abc import Iterator

from conversion.errors import ConversionError
from medseg_jax.errors import Interrupted, UserError
from medseg_jax.runtime.wording import for_reader

_OUT_OF_MEMORY = (
    "The device ran out of memory ({detail}). These settings need less, and a run resumes with any of them: "
    "a lower train.micro_batch_size, `model.remat=true`, or, on several devices, `train.sharding=full`. "
    "A new run can also lower train.batch_size or model.image_size."
)
_BUCKET_REFUSED = (
    "A request to the bucket failed ({detail}). If this machine has no credentials, run "
    "`gcloud auth application-default login`. Then try again."
)
_LOST_PROCESS = (
    "This process lost its connection to another of the job ({detail}). What was saved is intact. "
    "Start the same job again to go on."
)


@contextlib.contextmanager
def user_errors() -> Iterator[None]:
    """Whatever a user can put right becomes a `UserError`. Also a decorator."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if message := _explain(error):
            raise UserError(message) from error
        raise


@contextlib.contextmanager
def ending_job_on_failure() -> Iterator[None]:
    """In a job of several, a process that fails says why and exits, or the others would wait for ever."""
    try:
        with user_errors():
            yield
    except BaseException as error:
        status = error.code if isinstance(error, SystemExit) else 1
        # After a signal all processes are here, and can shut down in order.
        if status and not isinstance(error, Interrupted) and _is_in_job():
            from medseg_jax.runtime import cluster

            if isinstance(error, UserError):
                print_error(error)
            elif not isinstance(error, SystemExit):
                traceback.print_exception(error)
            cluster.leave(status if isinstance(status, int) else 1)
        raise


def print_error(error: UserError) -> None:
    print(f"Error: {for_reader(str(error))}", file=sys.stderr)


def _is_in_job() -> bool:
    # Looked up, because importing it takes seconds, and no job is joined without it.
    cluster = sys.modules.get("medseg_jax.runtime.cluster")
    return cluster is not None and cluster.is_shared()


def _explain(error: Exception) -> str | None:
    """The cause and the remedy, unless the error is a fault of this program."""
    detail = str(error).partition("\n")[0][:200].rstrip(".")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        place = f" that holds {error.filename}" if error.filename else ""
        return f"The disk{place} is full. What was saved is intact. Free space and try again."
    if isinstance(error, OSError | ConversionError):
        return str(error)
    if type(error).__module__ == "gcsfs.retry":  # By name, here and below, because importing takes seconds.
        return _BUCKET_REFUSED.format(detail=detail)
    # Eager operations report the runtime's errors as ValueError.
    if isinstance(error, ValueError) or type(error).__name__ == "JaxRuntimeError":
        if "RESOURCE_EXHAUSTED" in detail or "Out of memory" in detail:
            return _OUT_OF_MEMORY.format(detail=detail)
        if _is_in_job() and any(sign in detail for sign in ("Gloo", "NCCL", "UNAVAILABLE")):
            return _LOST_PROCESS.format(detail=detail)
    return None
