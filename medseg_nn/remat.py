"""Recomputing a layer in the backward pass, in place of keeping its activations."""

from typing import Any

import flax.linen as nn
import jax
from jaxtyping import Array, Float

from medseg_nn.masks import Tree


def call_rematerialised(layer: nn.Module, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`layer(x)`, keeping only `x` for the gradient. The layer is bound, and keeps the shape of `x`.

    Under `nn.remat`, the CPU scheduler of JAX 0.10 recomputes every layer before it starts on any gradient,
    and so holds most activations after all. Here a layer's recomputation waits for its cotangent.
    """
    if layer.is_initializing():
        return layer(x)
    module, variables = layer.unbind()

    def apply(variables: Tree, x: Array) -> Any:
        return module.apply(variables, x)

    def backward(inputs: tuple[Tree, Array], cotangent: Array) -> tuple[Tree, Array]:
        (variables, x), cotangent = jax.lax.optimization_barrier((inputs, cotangent))
        # JAX 0.10 drops the barrier on a CPU, but it cannot drop a product with zero, which might be NaN.
        x += 0 * cotangent
        return jax.vjp(apply, variables, x)[1](cotangent)

    recomputed = jax.custom_vjp(apply)
    recomputed.defvjp(lambda *inputs: (apply(*inputs), inputs), backward)
    return recomputed(variables, x)
