"""Recomputing a layer in the backward pass, in place of keeping its activations."""

from typing import Any, cast

import flax.linen as nn
import jax
from flax.core import Scope
from jaxtyping import Array, Float

from medseg_nn.masks import Tree


def call_rematerialised(layer: nn.Module, x: Float[Array, "*shape"], **static: Any) -> Float[Array, "*shape"]:
    """`layer(x, **static)`, keeping only `x` for the gradient.

    The layer is bound, keeps the shape of `x` and changes no variable. It draws the very keys that a
    plain call would, in both passes. `static` is for Python values, such as `train=True`.

    Under `nn.remat`, the CPU scheduler of JAX 0.10 recomputes every layer before it starts on any gradient,
    and so holds most activations after all. Here a layer's recomputation waits for its cotangent.
    """
    if layer.is_initializing():
        return layer(x, **static)
    scope, (module, variables) = cast(Scope, layer.scope), layer.unbind()

    def call(clone: nn.Module, x: Array) -> Any:
        # Flax derives a key from the module's path, which `scope.rngs` carry, and from these counters.
        cast(Scope, clone.scope).rng_counters = scope.rng_counters
        return clone(x, **static)

    # Traced once, here: by the backward pass the counters have moved on, and interceptors are gone.
    inputs = variables, dict(scope.rngs), x
    traced = jax.make_jaxpr(lambda variables, rngs, x: nn.apply(call, module)(variables, x, rngs=rngs))(
        *inputs
    )

    def apply(*inputs: Tree | Array) -> Array:
        (y,) = jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *jax.tree.leaves(inputs))
        return y

    def backward(inputs: tuple[Tree, Tree, Array], cotangent: Array) -> tuple[Tree, None, Array]:
        variables, rngs, x = inputs
        variables, x, cotangent = jax.lax.optimization_barrier((variables, x, cotangent))
        # JAX 0.10 drops the barrier on a CPU, but it cannot drop a product with zero, which might be NaN.
        x += 0 * cotangent
        of_variables, of_x = jax.vjp(lambda v, x: apply(v, rngs, x), variables, x)[1](cotangent)
        return of_variables, None, of_x

    recomputed = jax.custom_vjp(apply)
    recomputed.defvjp(lambda *inputs: (apply(*inputs), inputs), backward)
    return recomputed(*inputs)
