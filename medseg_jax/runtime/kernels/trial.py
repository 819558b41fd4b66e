"""Checking an operation's kernels against its plain form on this process's first device, and timing them."""

import functools
import re
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from medseg_jax.runtime.devices import jit_on, mesh_of, replicate
from medseg_jax.runtime.kernels.cases import KernelCase
from medseg_nn.kernels import Backend, KernelRefused

# Of any one result or gradient, in norm. Two right forms in bfloat16 differ by up to about 1e-2.
_TOLERANCES = {"bfloat16": 3e-2, "float32": 1e-3}
# A few wrong values would vanish in a norm. One may be off by this many tolerances of the largest value.
_LOCAL_SLACK = 5
_FULL_DEVICE = re.compile(r"out of memory(?! in memory space vmem)", re.IGNORECASE)
_ROUNDS, _CALLS = 3, 5
_Operands = Sequence[Mapping[str, Any]]


class TrialOutcome(NamedTuple):
    """The time forward and backward, and the largest relative error. One with a `fault` is not to be used."""

    seconds: float | None = None
    error: float | None = None
    fault: str | None = None


def forward_and_backward(
    cases: Sequence[KernelCase], backend: Backend, dtype: np.dtype
) -> jax.stages.Wrapped:
    """From each case's operands to its result and their gradients."""

    def one(case: KernelCase, operands: Mapping[str, Any]) -> Any:
        varied = {name: operands[name] for name, operand in case.operands(dtype).items() if operand.varies}
        result, pull_back = jax.vjp(lambda varied: case(backend, **{**operands, **varied}), varied)
        # Each case's first operand is noise of the right kind, if not of the right shape.
        cotangent = jax.numpy.resize(operands[next(iter(case.operands(dtype)))][::-1], result.shape)
        return {"result": result, **pull_back(cotangent)[0]}

    return jit_on(_first_device(), dtype, lambda operands: list(map(one, cases, operands)))


def try_out(
    cases: Sequence[KernelCase], backends: Sequence[Backend], dtype: np.dtype
) -> dict[Backend, TrialOutcome]:
    """The outcome of the plain form, and of each of `backends`."""
    rng = np.random.default_rng(0)
    drawn = [
        {
            name: (each.mean + each.deviation * rng.standard_normal(each.shape, np.float32)).astype(
                each.dtype
            )
            for name, each in case.operands(dtype).items()
        }
        for case in cases
    ]
    operands = replicate(drawn, _first_device())
    plain = forward_and_backward(cases, "portable", dtype)
    expected = jax.device_get(plain(operands))

    def outcome(backend: Backend) -> TrialOutcome:
        fused = forward_and_backward(cases, backend, dtype)
        try:
            with warnings.catch_warnings(action="error", category=KernelRefused):
                actual = jax.device_get((fused(operands), _forward(cases, backend, dtype)(operands)))
        except Exception as failure:  # Compilers and libraries raise many types.
            if _FULL_DEVICE.search(str(failure)):  # That says nothing lasting about the kernel.
                raise
            return TrialOutcome(fault=first_line(failure))
        errors = jax.tree.map(_relative_error, actual, (expected, [each["result"] for each in expected]))
        error = float(np.max(jax.tree.leaves(errors)))
        if not error < _TOLERANCES[dtype.name]:
            return TrialOutcome(fault=f"its results differ from the plain form's by {error:.1e}")
        return TrialOutcome(_seconds(functools.partial(fused, operands)), error)

    outcomes: dict[Backend, TrialOutcome] = {
        "portable": TrialOutcome(_seconds(functools.partial(plain, operands)))
    }
    return outcomes | {backend: outcome(backend) for backend in backends}


def first_line(failure: Exception) -> str:
    return (str(failure).strip() or repr(failure)).splitlines()[0][:160].rstrip(".")


def _forward(cases: Sequence[KernelCase], backend: Backend, dtype: np.dtype) -> jax.stages.Wrapped:
    """As in inference, where a kernel that keeps nothing for a gradient is another kernel."""

    def results(operands: _Operands) -> list[jax.Array]:
        return [case(backend, **own) for case, own in zip(cases, operands, strict=True)]

    return jit_on(_first_device(), dtype, results)


def _first_device() -> Mesh:
    return mesh_of(jax.local_devices()[:1])


def _relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    expected = expected.astype(np.float32)
    difference = actual.astype(np.float32) - expected
    # A gradient that is zero by symmetry has only rounding errors.
    overall = np.linalg.norm(difference) / np.maximum(np.linalg.norm(expected), 1)
    local = np.abs(difference).max() / np.maximum(np.abs(expected).max(), 1)
    return float(np.maximum(overall, local / _LOCAL_SLACK))


def _seconds(run: functools.partial) -> float:
    def one_round() -> float:
        start = time.perf_counter()
        for _ in range(_CALLS):  # Queued together, so that the host's part overlaps the device's.
            result = run()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / _CALLS

    return min(one_round() for _ in range(_ROUNDS))
