"""How a process learns from its environment which job it belongs to."""

import os
import re
import zlib
from typing import Any

from medseg_jax.errors import UserError

_BY_HAND = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
_LOOPBACK = ("localhost:", "127.", "[::1]:")
_PORTS = range(61440, 65536)  # Those that JAX picks from, above Linux's ephemeral ones.


def launched_job() -> dict[str, Any] | None:
    """The arguments for `jax.distributed.initialize`, or None for a process that was started alone."""
    if _BY_HAND[1] in os.environ or _BY_HAND[2] in os.environ:
        return _numbered_by_hand()
    # Before Slurm: in an allocation, ranks inherit the variables of the step that started MPI's daemons.
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        return _open_mpi() if os.environ["OMPI_COMM_WORLD_SIZE"] != "1" else None
    if os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        return {"cluster_detection_method": "slurm"}
    return None


def _numbered_by_hand() -> dict[str, Any]:
    address, count, index = (os.environ.get(name, "") for name in _BY_HAND)
    if not (address and count.isdecimal() and index.isdecimal() and int(index) < int(count)):
        raise UserError(
            "For several processes, set JAX_COORDINATOR_ADDRESS to the first one's HOST:PORT, "
            "JAX_NUM_PROCESSES to their number, and JAX_PROCESS_ID to each one's index, from 0."
        )
    return _job(address, int(count), int(index))


def _open_mpi() -> dict[str, Any]:
    """JAX's own detection needs Open MPI 4, or mpi4py."""
    count, rank = int(os.environ["OMPI_COMM_WORLD_SIZE"]), int(os.environ["OMPI_COMM_WORLD_RANK"])
    if address := os.environ.get("JAX_COORDINATOR_ADDRESS"):
        return _job(address, count, rank)
    if "OMPI_MCA_orte_hnp_uri" in os.environ:
        return {"cluster_detection_method": "ompi"}
    # Open MPI 5 names a job prterun-HOST-PID@1, after its launcher. It tells no rank where rank 0 is.
    name, own_host = os.environ.get("PMIX_NAMESPACE", ""), os.environ.get("PMIX_HOSTNAME", "")
    launcher = re.fullmatch(r"\w+-(.+)-\d+@\d+", name)
    if not launcher or (rank == 0 and launcher[1].partition(".")[0] != own_host.partition(".")[0]):
        raise UserError(
            "The ranks cannot find rank 0. Start mpirun on that rank's host, or name the host and a free "
            "port with `mpirun -x JAX_COORDINATOR_ADDRESS=HOST:PORT`."
        )
    port = os.environ.get("JAX_COORDINATOR_PORT") or _PORTS[zlib.crc32(name.encode()) % len(_PORTS)]
    alone_on_host = os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(count)
    return _job(f"{'127.0.0.1' if alone_on_host else launcher[1]}:{port}", count, rank)


def _job(address: str, count: int, index: int) -> dict[str, Any]:
    if not re.fullmatch(r".+:\d+", address):
        raise UserError(f"JAX_COORDINATOR_ADDRESS is {address!r}. Set it to the first process's HOST:PORT.")
    return {
        "coordinator_address": address,
        "num_processes": count,
        "process_id": index,
        "cluster_detection_method": "deactivate",
        # JAX would listen on every interface, even for a job that stays on this machine.
        "coordinator_bind_address": address if address.startswith(_LOOPBACK) else None,
    }
