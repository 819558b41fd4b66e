"""Put L³ on your own Flax model, and train only its factors with plain Optax."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from medseg_nn import L3Dense, merge, partition, trainable_mask
from medseg_nn.masks import Tree


class Regressor(nn.Module):
    dense: Callable[..., nn.Module] = nn.Dense

    @nn.compact
    def __call__(self, x: Float[Array, "b 32"]) -> Float[Array, "b 16"]:
        return self.dense(16, name="output")(nn.tanh(self.dense(64, name="hidden")(x)))


key = jax.random.key(0)
x = jax.random.normal(jax.random.key(1), (256, 32))
pretrained = Regressor().init(key, x)["params"]  # Your own weights go here.
targets = Regressor().apply({"params": pretrained}, x) * (1 + 0.5 * x[:, :1])  # The new task.

# L3Dense keeps nn.Dense's parameters where they were, and starts out computing the same.
model = Regressor(functools.partial(L3Dense, rank=2))
params = merge(model.init(key, x)["params"], pretrained)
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
