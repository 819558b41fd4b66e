"""The faster right form of each operation: tried once on a kind of device, and remembered in the cache."""

import contextlib
import functools
import importlib.resources
import json
from collections.abc import Sequence

import jax
import numpy as np
from flax.core import FrozenDict

from medseg_jax.errors import UserError
from medseg_jax.runtime import cluster
from medseg_jax.runtime.console import say
from medseg_jax.runtime.kernels.cases import KernelCase, KernelCases
from medseg_jax.runtime.kernels.trial import TrialOutcome, first_line, try_out
from medseg_jax.storage.cache import cache_root
from medseg_jax.storage.files import write_json
from medseg_jax.storage.hashes import fingerprint
from medseg_nn.kernels import Backend, Backends


def backends_on(device: jax.Device, dtype: np.dtype) -> Sequence[Backend]:
    """Those worth a trial there."""
    if device.platform == "tpu":
        return ["splash"]
    # They need an A100 or later. AMD's cards are GPUs too, with capabilities such as "gfx90a".
    generation = device.compute_capability.partition(".")[0] if device.platform == "gpu" else ""
    return (
        ["triton", "cudnn"] if generation.isdecimal() and int(generation) >= 8 and dtype.itemsize == 2 else []
    )


def candidates(cases: Sequence[KernelCase], offered: Sequence[Backend]) -> list[Backend]:
    return [backend for backend in offered if any(backend in case.backends for case in cases)]


def choose_backends(operations: KernelCases, dtype: np.dtype) -> Backends:
    """The same in every process of a job. It is no collective: one process may call it alone."""
    offered, chosen = backends_on(jax.local_devices()[0], dtype), {}
    for operation, cases in operations.items():
        if backends := candidates(cases, offered):
            question = fingerprint(operation, cases, backends, dtype)
            choose = functools.partial(_choose, question, operation, cases, backends, dtype)
            chosen[operation] = cluster.first_answer(question, choose)
    return FrozenDict(chosen) if chosen else "portable"


def _choose(
    question: str, operation: str, cases: Sequence[KernelCase], backends: Sequence[Backend], dtype: np.dtype
) -> Backend:
    device = jax.local_devices()[0]
    machine = device.device_kind, device.client.platform_version, jax.__version__
    record = cache_root() / "kernels" / f"{operation}-{fingerprint(question, machine, *_sources())}.json"
    with contextlib.suppress(OSError, ValueError, KeyError):
        return json.loads(record.read_bytes())["chosen"]

    say(f"Checking and timing the kernels for {operation} on this {device.device_kind}, once.")
    try:
        outcomes = try_out(cases, backends, dtype)
    except jax.errors.JaxRuntimeError as failure:  # As on a crowded card. The next job tries again.
        say(f"{operation} falls back to its plain form, since the trial failed: {first_line(failure)}.")
        return "portable"
    seconds = {backend: outcome.seconds for backend, outcome in outcomes.items() if outcome.seconds}
    chosen = min(seconds, key=seconds.__getitem__)
    if chosen == "portable":
        reasons = "; ".join(_reason(backend, outcomes[backend], seconds[chosen]) for backend in backends)
        say(f"{operation} falls back to its plain form ({reasons}). Delete {record} to try again.")
    details = {backend: outcome._asdict() for backend, outcome in outcomes.items()}
    try:
        write_json(record, {"chosen": chosen, "device": device.device_kind, "outcomes": details})
    except (OSError, UserError) as failure:
        say(f"The next job will repeat this trial, since its result cannot be kept: {first_line(failure)}.")
    return chosen


def _reason(backend: Backend, outcome: TrialOutcome, plain_seconds: float) -> str:
    if outcome.seconds:
        return f"{backend} takes {outcome.seconds / plain_seconds:.2f} times as long"
    return f"{backend}: {outcome.fault}"


@functools.cache
def _sources() -> list[bytes]:
    """An edited kernel is a new one."""
    files = sorted(importlib.resources.files("medseg_nn.kernels").iterdir(), key=str)
    return [file.read_bytes() for file in files if file.name.endswith(".py")]
