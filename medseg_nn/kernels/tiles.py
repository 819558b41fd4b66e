"""What the GPU kernels share: tiles that may overhang their arrays, and a launch through Pallas's Triton.

Pallas takes half a second to import, so only a layer that is given the `triton` back end imports this.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Bool, Float, Int

Ref = Any
# Tensor cores take no shorter side.
SMALLEST_SIDE = 16
# Along the second and third axes of a CUDA grid.
_MOST_PROGRAMS = 2**16 - 1


class Axis(NamedTuple):
    """The places that a tile covers along one axis. `valid` is None where all are."""

    places: Int[Array, "n"]
    valid: Bool[Array, "n"] | None = None

    def shifted(self, offset: int | Array) -> "Axis":
        return Axis(self.places + offset, self.valid)


def padded(length: int) -> int:
    """Triton's sides are powers of two."""
    return max(pl.next_power_of_2(length), SMALLEST_SIDE)


def span(number: int | Array, side: int, length: int) -> Axis:
    """The tile of that `number`, along an axis of `length`."""
    index = number * side + jnp.arange(side, dtype=jnp.int32)
    return Axis(index, index < length if length % side else None)


def load(ref: Ref, *axes: Axis | int | Array) -> Array:
    """Zero where the tile overhangs."""
    index, mask = _address(axes)
    return triton.load(ref.at[index], mask=mask, other=None if mask is None else 0)


def store(ref: Ref, value: Array, *axes: Axis | int | Array) -> None:
    index, mask = _address(axes)
    triton.store(ref.at[index], value.astype(ref.dtype), mask=mask)


def _address(axes: Sequence[Axis | int | Array]) -> tuple[tuple[Any, ...], Array | None]:
    shape = tuple(len(axis.places) for axis in axes if isinstance(axis, Axis))
    index, masks, dimension = [], [], 0
    for axis in axes:
        if isinstance(axis, Axis):
            spread = functools.partial(
                jax.lax.broadcast_in_dim, shape=shape, broadcast_dimensions=[dimension]
            )
            masks += [] if axis.valid is None else [spread(axis.valid)]
            dimension += 1
        index.append(spread(axis.places) if isinstance(axis, Axis) else axis)
    return tuple(index), functools.reduce(operator.and_, masks) if masks else None


def product(x: Float[Array, "m k"], y: Float[Array, "k n"], dtype: jnp.dtype) -> Float[Array, "m n"]:
    """Of operands rounded to `dtype`, summed in float32."""
    # A program that asks for the highest precision everywhere must not take 16 bits off the tensor cores.
    precision = jax.lax.Precision.DEFAULT if jnp.dtype(dtype).itemsize == 2 else None
    return jnp.dot(x.astype(dtype), y.astype(dtype), precision=precision, preferred_element_type=jnp.float32)


def launch(
    kernel: Callable[..., None],
    name: str,
    grid: tuple[int, ...],
    inputs: Any,
    outputs: Any,
    *,
    warps: int,
    stages: int,
) -> Any:
    """`kernel(inputs, outputs)` on references to whole arrays. The grid's first axis varies fastest.

    Off an NVIDIA GPU, Pallas's interpreter runs it, which is slow and meant for tests.
    """
    if max(grid[1:]) > _MOST_PROGRAMS:
        raise NotImplementedError(f"A GPU cannot launch a grid of {grid}.")
    call = functools.partial(
        pl.pallas_call,
        kernel,
        out_shape=[outputs],
        grid=grid,
        name=name,
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=stages),
    )
    return jax.lax.platform_dependent(inputs, cuda=call(), default=call(interpret=True))[0]
