"""Per-example gradients, and several seeds trained at once. Both are one `vmap`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from medseg_nn import L3Dense, dice_bce_loss, merge, partition, trainable_mask

Tree = dict  # Of arrays, nested.

# A segmenter that looks at each pixel alone. Any module, `l3seg_jax.L3Seg` included, goes the same way.
model = nn.Sequential([L3Dense(16, rank=2), nn.relu, nn.Dense(1)])
optimizer = optax.adam(3e-2)
images = jax.random.normal(jax.random.key(0), (8, 16, 16, 3))
masks = (images[..., 0] > 0.5).astype(jnp.float32)
masks = masks.at[5].set(1 - masks[5])  # One mask is saved inverted.


def loss(
    trainable: Tree, frozen: Tree, images: Float[Array, "b h w 3"], masks: Float[Array, "b h w"]
) -> Array:
    return dice_bce_loss(model.apply({"params": merge(trainable, frozen)}, images)[..., 0], masks)


def train(key: Array) -> tuple[Tree, Tree, Float[Array, "steps"]]:
    params = model.init(key, images)["params"]
    trainable, frozen = partition(params, trainable_mask(params, also=["layers_2/*"]))

    def step(carry: tuple[Tree, optax.OptState], _: None) -> tuple[tuple[Tree, optax.OptState], Array]:
        trainable, state = carry
        value, gradients = jax.value_and_grad(loss)(trainable, frozen, images, masks)
        updates, state = optimizer.update(gradients, state)
        return (optax.apply_updates(trainable, updates), state), value

    (trainable, _), losses = jax.lax.scan(step, (trainable, optimizer.init(trainable)), length=100)
    return trainable, frozen, losses


trainable, frozen, losses = jax.jit(jax.vmap(train))(jax.random.split(jax.random.key(1), 4))
print("Final loss by seed:", losses[:, -1])

# With the first seed's model, each example is a batch of one.
first_seed = jax.tree.map(lambda leaf: leaf[0], (trainable, frozen))
per_example = jax.jit(jax.vmap(jax.grad(loss), in_axes=(None, None, 0, 0)))
norms = jax.vmap(optax.tree.norm)(per_example(*first_seed, images[:, None], masks[:, None]))
print("Gradient norm by example:", norms)
print(f"Example {norms.argmax()} pulls hardest, so check its mask.")
