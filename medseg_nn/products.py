"""Matrix products whose gradients suit XLA."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


@jax.custom_jvp
def thin_product(x: Float[Array, "n i"], matrix: Float[Array, "i o"]) -> Float[Array, "n o"]:
    """`x @ matrix` for many rows, where `i` or `o` is small.

    The matrix's gradient is `xᵀ g`, which a CPU computes faster if the thin one is transposed.
    """
    return x @ matrix


@thin_product.defjvp
def _thin_product_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (x, matrix), (dx, dmatrix) = primals, tangents
    # The barriers stop XLA from folding the transposes back into the products.
    if x.shape[1] <= matrix.shape[1]:
        change = jnp.einsum("in,io->no", jax.lax.optimization_barrier(x.T), dmatrix)
    else:
        change = jax.lax.optimization_barrier(
            jnp.einsum("oi,ni->on", jax.lax.optimization_barrier(dmatrix.T), x)
        ).T
    return x @ matrix, dx @ matrix + change
