"""Where CLIP looks: maps from 0 to 1, at the size of its input."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, Key

from medseg_nn import resize_bilinear
from medseg_nn.masks import Tree
from vilmedsam_jax.clip import Clip

_STEPS = 10
_INITIAL_LOGIT = 5.0
_ADAM = optax.adam(learning_rate=1.0)


@functools.partial(jax.jit, static_argnames=("clip", "layer"))
def m2ib(
    clip: Clip,
    variables: Tree,
    images: Float[Array, "#b s s 3"],
    ids: Int[Array, "#b l"],
    mask: Bool[Array, "#b l"] | None = None,
    *,
    layer: int,
    beta: Float[Array, "#b"] | float = 0.1,
    sigma: Float[Array, "#b"] | float = 1.0,
    keys: Key[Array, "b"] | None = None,
    noise: Float[Array, "b 10 n c"] | None = None,
) -> Float[Array, "b s s"]:
    """The multi-modal information bottleneck (Wang et al., 2023): what in each image matches its text.

    Each map has its own random key, or its own ten draws of `noise`, so the rest of the batch does not
    affect it. One image may go with several texts, or one text with several images; it is encoded once.
    """
    features: Any = clip.apply(variables, images, layer, method=Clip.features_at)
    text: Any = clip.apply(variables, ids, mask, method=Clip.encode_text)
    return m2ib_from_features(
        clip, variables, features, text, layer=layer, beta=beta, sigma=sigma, keys=keys, noise=noise
    )


@functools.partial(jax.jit, static_argnames=("clip", "layer"))
def m2ib_from_features(
    clip: Clip,
    variables: Tree,
    features: Float[Array, "#b n c"],
    text: Float[Array, "#b e"],
    *,
    layer: int,
    beta: Float[Array, "#b"] | float = 0.1,
    sigma: Float[Array, "#b"] | float = 1.0,
    keys: Key[Array, "b"] | None = None,
    noise: Float[Array, "b 10 n c"] | None = None,
) -> Float[Array, "b s s"]:
    """`m2ib` for a caller that keeps the results of `Clip.features_at` and `Clip.encode_text`."""
    last = clip.config.vision.depth - 2  # After the final block, patches no longer reach the embedding.
    if not 0 <= layer <= last:
        raise ValueError(f"The bottleneck's layer must be from 0 to {last} for this CLIP, not {layer}.")
    if keys is not None and noise is None:
        noise = jax.vmap(lambda key: jax.random.normal(key, (_STEPS, *features.shape[1:])))(keys)
    elif keys is not None or noise is None:
        raise ValueError("Pass either `keys`, one for each map, or `noise`.")
    if max(len(features), len(text)) > len(noise):
        raise ValueError(f"Each map needs its own key: {max(len(features), len(text))}, not {len(noise)}.")

    x, text = features.astype(jnp.float32), text.astype(jnp.float32)
    deviation = jnp.reshape(sigma, (-1, 1, 1))

    def kl(a: Float[Array, "b n c"]) -> Float[Array, "b n c"]:
        kept, log_dropped = jax.nn.sigmoid(a), jax.nn.log_sigmoid(-a)
        return 0.5 * ((kept * x / deviation) ** 2 + (1 - kept) ** 2 - 1 - 2 * log_dropped)

    def loss(a: Float[Array, "b n c"], epsilon: Float[Array, "b n c"]) -> Float[Array, ""]:
        kept = jax.nn.sigmoid(a)
        z = kept * x + (1 - kept) * deviation * epsilon
        embedding: Any = clip.apply(variables, z, layer, method=Clip.encode_features)
        cosine = optax.cosine_similarity(embedding.astype(jnp.float32), text, epsilon=1e-12)
        # A mean would shrink each image's gradient towards Adam's epsilon as the batch grows.
        return (beta * kl(a).mean((1, 2)) - cosine).sum()

    def step(carry: tuple[Any, optax.OptState], epsilon: Array) -> tuple[tuple[Any, optax.OptState], None]:
        a, state = carry
        updates, state = _ADAM.update(jax.grad(loss)(a, epsilon), state)
        return (optax.apply_updates(a, updates), state), None

    start = jnp.full((len(noise), *x.shape[1:]), _INITIAL_LOGIT, jnp.float32)
    # The map is the last step's KL, which that step's own update does not reach.
    (a, _), _ = jax.lax.scan(step, (start, _ADAM.init(start)), noise.swapaxes(0, 1)[:-1])
    return _token_scores_to_map(kl(a).sum(-1), clip.config.vision.image_size)


@functools.partial(jax.jit, static_argnames="clip")
def attention_rollout(clip: Clip, variables: Tree, images: Float[Array, "b s s 3"]) -> Float[Array, "b s s"]:
    """How much of each patch flows into the class token (Abnar and Zuidema, 2020). It takes no text."""
    blocks: Any = clip.apply(variables, images, method=Clip.mean_attention)
    identity = jnp.eye(blocks[0].shape[-1])
    class_row = identity[:1]
    for weights in reversed(blocks):
        flow = weights + identity
        class_row = class_row @ (flow / flow.sum(-1, keepdims=True))
    return _token_scores_to_map(class_row[:, 0], clip.config.vision.image_size)


def _token_scores_to_map(scores: Float[Array, "b n"], size: int) -> Float[Array, "b s s"]:
    """Drop the class token, resize, and scale to 0–1. Equal scores give zeros."""
    side = math.isqrt(scores.shape[1] - 1)
    patches = scores[:, 1:].reshape(-1, side, side)
    # Shifted first, or the resize would give a flat map rounding errors for the scaling to magnify.
    maps = resize_bilinear(patches - patches.min((1, 2), keepdims=True), (size, size))
    maps -= maps.min((1, 2), keepdims=True)
    peak = maps.max((1, 2), keepdims=True)
    return jnp.minimum(maps / jnp.where(peak > 0, peak, 1), 1)
