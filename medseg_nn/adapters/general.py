"""An adapter on a dense layer with any axes, which it sees as a matrix from inputs to outputs."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from medseg_nn.dense import FACTOR_NAMES, Adapter, Factors, Kind, adapt


class Sizes(NamedTuple):
    """A kernel as `(*stack, inputs, outputs)`. Scans, `vmap` and batch axes make a stack."""

    inputs: int
    outputs: int
    stack: tuple[int, ...] = ()

    @classmethod
    def of_kernel(cls, shape: tuple[int, ...], input_axes: int, output_axes: int) -> "Sizes":
        start = len(shape) - input_axes - output_axes
        return cls(math.prod(shape[start:-output_axes]), math.prod(shape[-output_axes:]), shape[:start])


def checked_adapter(kind: Kind, rank: int) -> Adapter:
    if kind not in FACTOR_NAMES:
        raise ValueError(f"`kind` is {kind!r}, but must be one of {list(FACTOR_NAMES)}.")
    if rank < 1:
        raise ValueError(f"`rank` is {rank}, but must be at least 1.")
    return Adapter(kind, rank)


@functools.partial(jax.jit, static_argnums=(0, 1))
def draw_factors(adapter: Adapter, sizes: Sizes, key: PRNGKeyArray) -> dict[str, Array]:
    return Factors(adapter).init(key, *sizes)["params"]


def adapt_general(
    kind: Kind,
    factors: Mapping[str, Array],
    x: Float[Array, "..."],
    base: Float[Array, "..."],
    axes: Sequence[int],
    batch_axes: int,
) -> Float[Array, "..."]:
    """`adapt`, for a layer that contracts `axes` of `x` and has `batch_axes` leading batch axes."""
    x = jnp.asarray(x, base.dtype)
    # Flax pairs the kernel's axes with the input's in ascending order.
    x = jnp.moveaxis(x, sorted(axis % x.ndim for axis in axes), range(-len(axes), 0))
    kept = x.ndim - len(axes)
    rows = (*x.shape[:batch_axes], math.prod(x.shape[batch_axes:kept]))
    function = functools.partial(adapt, kind)
    for _ in range(batch_axes):
        function = jax.vmap(function)
    x, y = (array.reshape(*rows, math.prod(array.shape[kept:])) for array in (x, base))
    return function(factors, x, y).reshape(base.shape)
