"""Dividing NVIDIA GPUs among the processes that see them, before JAX opens any.

JAX gives a host's nth process its nth GPU and no other, or every GPU to each process that is started by hand.
"""

import collections
import ctypes
import os
from collections.abc import Sequence

import jax

from medseg_jax.errors import UserError

_DRIVER = "libcuda.so.1"
_UUID_BYTES = 16


def visible_gpus() -> dict[str, int]:
    """The ordinals of those that this process may use, by UUID.

    Only a UUID tells whether two processes see the same GPU: under cgroups, each calls its own first one 0.
    """
    if not _wants_cuda():
        return {}
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return {}
    count, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(_UUID_BYTES)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return {}
    chosen, found = os.environ.get("JAX_LOCAL_DEVICE_IDS"), {}
    for ordinal in map(int, chosen.split(",")) if chosen else range(count.value):
        if driver.cuDeviceGet(ctypes.byref(device), ordinal) or driver.cuDeviceGetUuid_v2(uuid, device):
            raise UserError(f"There is no GPU {ordinal} among {count.value}. Check JAX_LOCAL_DEVICE_IDS.")
        found[uuid.raw.hex()] = ordinal
    return found


def _wants_cuda() -> bool:
    return bool({"cuda", "gpu"} & set((jax.config.values["jax_platforms"] or "cuda").split(",")))


def divide(seen: Sequence[Sequence[str]]) -> list[Sequence[str]]:
    """Each process's GPUs, from those that each sees. All get equally many, as they do rows of a batch."""
    if not any(seen):
        return list(seen)
    sharers = collections.defaultdict(list)
    for process, gpus in enumerate(seen):
        sharers[frozenset(gpus)].append(process)
    if sum(map(len, sharers)) > len(frozenset().union(*sharers)):
        raise UserError(
            "Some processes of this job see partly the same GPUs. Set CUDA_VISIBLE_DEVICES so that those of "
            "a host see either all the same, or each its own."
        )
    gpus_of_tightest, tightest = min(sharers.items(), key=lambda item: len(item[0]) // len(item[1]))
    each = len(gpus_of_tightest) // len(tightest)
    if not each:
        raise UserError(
            f"There are too few GPUs for process {', '.join(map(str, tightest))} of this job: "
            f"{len(gpus_of_tightest)} in all. Start at most one process for each GPU of a host."
        )
    shares = {
        process: seen[group[0]][place * each : (place + 1) * each]
        for group in sharers.values()
        for place, process in enumerate(group)
    }
    return [shares[process] for process in range(len(seen))]
