"""Put L³ on an NNX model, and train only its factors."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float

from medseg_nn.nnx import AdapterParam, add_adapters


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.attention = nnx.MultiHeadAttention(num_heads=2, in_features=16, decode=False, rngs=rngs)
        self.head = nnx.Linear(16, 4, rngs=rngs)

    def __call__(self, x: Float[Array, "b n 16"]) -> Float[Array, "b n 4"]:
        return self.head(x + self.attention(x))


x = jax.random.normal(jax.random.key(1), (32, 6, 16))
pretrained = Block(nnx.Rngs(0))  # Your own model goes here.
targets = pretrained(x) * (1 + 0.5 * x[..., :1])  # The new task.

# A copy that starts out computing the same. `pretrained` stays as it is.
model = add_adapters(pretrained, targets=["*/query", "*/value", "head"], rank=2, key=jax.random.key(2))
optimizer = nnx.Optimizer(model, optax.adam(2e-2), wrt=AdapterParam)


def loss(model: Block) -> Float[Array, ""]:
    return jnp.mean((model(x) - targets) ** 2)


@nnx.jit
def step(model: Block, optimizer: nnx.Optimizer) -> Float[Array, ""]:
    value, gradients = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, AdapterParam))(model)
    optimizer.update(model, gradients)
    return value


losses = [float(step(model, optimizer)) for _ in range(60)]
print(f"{optax.tree.size(nnx.state(model, AdapterParam))} parameters trained.")
print(f"The loss fell from {losses[0]:.4f} to {losses[-1]:.4f}.")
