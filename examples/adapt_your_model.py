"""Put L³ on your own Flax model, and train only its factors with plain Optax."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from medseg_nn import add_adapters, merge, partition, trainable_mask

Tree = Mapping[str, Any]


class Regressor(nn.Module):
    @nn.compact
    def __call__(self, x: Float[Array, "b 32"]) -> Float[Array, "b 16"]:
        return nn.Dense(16, name="output")(nn.tanh(nn.Dense(64, name="hidden")(x)))


key = jax.random.key(0)
x = jax.random.normal(jax.random.key(1), (256, 32))
pretrained = Regressor().init(key, x)["params"]  # Your own weights go here.
targets = Regressor().apply({"params": pretrained}, x) * (1 + 0.5 * x[:, :1])  # The new task.

# The pretrained weights keep their paths, and the new model starts out computing the same.
model, params = add_adapters(Regressor(), pretrained, targets=["hidden", "output"], rank=2, key=key)
factors, frozen = partition(params, trainable_mask(params))
optimizer = optax.adam(1e-2)


def loss(factors: Tree, frozen: Tree) -> Float[Array, ""]:
    return jnp.mean((model.apply({"params": merge(factors, frozen)}, x) - targets) ** 2)


@jax.jit
def step(factors: Tree, state: optax.OptState, frozen: Tree) -> tuple[Tree, optax.OptState, Float[Array, ""]]:
    value, gradients = jax.value_and_grad(loss)(factors, frozen)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(factors, updates), state, value


state, losses = optimizer.init(factors), []
for _ in range(300):
    factors, state, value = step(factors, state, frozen)
    losses.append(float(value))
print(f"{optax.tree.size(factors)} parameters trained, and {optax.tree.size(frozen)} stayed frozen.")
print(f"The loss fell from {losses[0]:.4f} to {losses[-1]:.4f}.")
