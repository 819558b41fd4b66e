"""Matrix products whose gradients suit XLA.

The gradient of `x @ y` by `y` is `xᵀ g`, which a CPU computes much faster once the smaller of `x` and `g`
is transposed in memory. The barriers stop XLA from folding those transposes back into the products.
"""

import functools

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier
from jax.typing import DTypeLike
from jaxtyping import Array, Float

_Pair = tuple[Array, Array]


def fence_on_gpu(x: Float[Array, "*batch c"]) -> Float[Array, "*batch c"]:
    """`x`. On a GPU it and its gradient are written out as rows, and no product is fused or merged across."""

    def as_rows(x: Array) -> Array:
        return optimization_barrier(x.reshape(-1, x.shape[-1])).reshape(x.shape)

    return jax.lax.platform_dependent(x, cuda=as_rows, default=lambda x: x)


def thin_product(x: Float[Array, "n i"], matrix: Float[Array, "i o"]) -> Float[Array, "n o"]:
    """`x @ matrix` for many rows, where `i` or `o` is small."""
    return small_left_product(x, matrix, None) if x.shape[1] <= matrix.shape[1] else _narrowing(x, matrix)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def small_left_product(
    x: Float[Array, "*batch n i"], y: Float[Array, "*batch i o"], dtype: DTypeLike | None
) -> Float[Array, "*batch n o"]:
    return jnp.matmul(x, y, preferred_element_type=dtype)


@small_left_product.defjvp
def _small_left_product_jvp(dtype: DTypeLike | None, primals: _Pair, tangents: _Pair) -> _Pair:
    (x, y), (dx, dy) = primals, tangents
    product = functools.partial(jnp.matmul, preferred_element_type=dtype)
    change = jnp.einsum("...in,...io->...no", optimization_barrier(x.mT), dy, preferred_element_type=dtype)
    return product(x, y), product(dx, y) + change


@jax.custom_jvp
def _narrowing(x: Float[Array, "n i"], matrix: Float[Array, "i o"]) -> Float[Array, "n o"]:
    return x @ matrix


@_narrowing.defjvp
def _narrowing_jvp(primals: _Pair, tangents: _Pair) -> _Pair:
    (x, matrix), (dx, dmatrix) = primals, tangents
    change = optimization_barrier(jnp.einsum("oi,ni->on", optimization_barrier(dmatrix.T), x)).T
    return x @ matrix, dx @ matrix + change
