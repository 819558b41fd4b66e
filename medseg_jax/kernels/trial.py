"""Checking an operation's kernels against its plain form on this process's first device, and timing them."""

import functools
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from medseg_jax.devices import in_precision
from medseg_jax.kernels.cases import Case
from medseg_nn.kernels import Backend, KernelRefused

# Of any one result or gradient. Two right forms in bfloat16 differ by up to about 1e-2.
_TOLERANCES = {"bfloat16": 3e-2, "float32": 1e-3}
_ROUNDS, _CALLS = 3, 5
_Operands = Sequence[Mapping[str, Any]]


class Outcome(NamedTuple):
    """The time forward and backward, and the largest relative error. One with a `fault` is not to be used."""

    seconds: float | None = None
    error: float | None = None
    fault: str | None = None


def forward_and_backward(cases: Sequence[Case], backend: Backend, dtype: np.dtype) -> jax.stages.Wrapped:
    """From each case's operands to its result and their gradients."""

    def one(case: Case, operands: Mapping[str, Any]) -> Any:
        varied = {name: operands[name] for name, operand in case.operands(dtype).items() if operand.varies}
        result, pull_back = jax.vjp(lambda varied: case(backend, **{**operands, **varied}), varied)
        # Each case's first operand is noise of the right kind, if not of the right shape.
        cotangent = jax.numpy.resize(operands[next(iter(case.operands(dtype)))][::-1], result.shape)
        return {"result": result, **pull_back(cotangent)[0]}

    return jax.jit(in_precision(dtype, lambda operands: list(map(one, cases, operands))))


def try_out(cases: Sequence[Case], backends: Sequence[Backend], dtype: np.dtype) -> dict[Backend, Outcome]:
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
    operands = jax.device_put(drawn, jax.local_devices()[0])
    plain = forward_and_backward(cases, "portable", dtype)
    expected = jax.device_get(plain(operands))

    def outcome(backend: Backend) -> Outcome:
        fused = forward_and_backward(cases, backend, dtype)
        try:
            with warnings.catch_warnings(action="error", category=KernelRefused):
                actual = jax.device_get(fused(operands))
        except Exception as failure:  # Compilers and libraries raise many types.
            if "Out of memory" in str(failure):  # That says nothing lasting about the kernel.
                raise
            return Outcome(fault=(str(failure).strip() or repr(failure)).splitlines()[0][:160].rstrip("."))
        error = float(np.max(jax.tree.leaves(jax.tree.map(_relative_error, actual, expected))))
        if not error < _TOLERANCES[dtype.name]:
            return Outcome(fault=f"its results differ from the plain form's by {error:.1e}")
        return Outcome(_seconds(functools.partial(fused, operands)), error)

    return {"portable": Outcome(_seconds(functools.partial(plain, operands)))} | {
        backend: outcome(backend) for backend in backends
    }


def _relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    # A gradient that is zero by symmetry has only rounding errors.
    return float(np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1))


def _seconds(run: functools.partial) -> float:
    def one_round() -> float:
        start = time.perf_counter()
        for _ in range(_CALLS):  # Queued together, so that the host's part overlaps the device's.
            result = run()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / _CALLS

    return min(one_round() for _ in range(_ROUNDS))
