"""Recomputing a layer in the backward pass, in place of keeping its activations."""

from typing import Any, cast

import flax.linen as nn
import jax
from flax.core import Scope
from jaxtyping import Array, Float

from medseg_nn.masks import Tree

# How many keys a module has drawn from each RNG stream, with the same for each of its children.
_Counters = dict[Any, Any]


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
    # Flax derives a key from the module's path, which `scope.rngs` carry, and from these counters.
    before: _Counters = {}
    after: _Counters = {}
    _copy_counters(scope.rng_counters, before)

    def replay(clone: nn.Module, x: Array) -> Any:
        counters = cast(Scope, clone.scope).rng_counters
        _copy_counters(before, counters)
        y = clone(x, **static)
        _copy_counters(counters, after)
        return y

    def apply(variables: Tree, rngs: Tree, x: Array) -> Any:
        return nn.apply(replay, module)(variables, x, rngs=rngs)

    def backward(inputs: tuple[Tree, Tree, Array], cotangent: Array) -> tuple[Tree, None, Array]:
        variables, rngs, x = inputs
        variables, x, cotangent = jax.lax.optimization_barrier((variables, x, cotangent))
        # JAX 0.10 drops the barrier on a CPU, but it cannot drop a product with zero, which might be NaN.
        x += 0 * cotangent
        of_variables, of_x = jax.vjp(lambda v, x: apply(v, rngs, x), variables, x)[1](cotangent)
        return of_variables, None, of_x

    recomputed = jax.custom_vjp(apply)
    recomputed.defvjp(lambda *inputs: (apply(*inputs), inputs), backward)
    y = recomputed(variables, dict(scope.rngs), x)
    _copy_counters(after, scope.rng_counters)  # So that another call of this layer draws anew.
    return y


def _copy_counters(source: _Counters, target: _Counters) -> None:
    """In place, because the scopes of children hold on to the nested dictionaries."""
    for name, count in source.items():
        if isinstance(count, dict):
            _copy_counters(count, target.setdefault(name, {}))
        else:
            target[name] = count
