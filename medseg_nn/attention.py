"""Scaled dot-product attention, with its softmax in float32."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def attention(
    query: Float[Array, "*batch q d"],
    key: Float[Array, "*batch k d"],
    value: Float[Array, "*batch k e"],
    *,
    bias: Float[Array, "*#batch #q k"] | None = None,
    key_mask: Bool[Array, "*#batch k"] | None = None,
    scale: float | None = None,
) -> Float[Array, "*batch q e"]:
    """`softmax(scale · Q Kᵀ + bias) V` over the keys where `key_mask` is True. Heads are a batch axis."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = jnp.einsum("...qd,...kd->...qk", query, key, preferred_element_type=jnp.float32) * scale
    if bias is not None:
        scores += bias
    if key_mask is not None:
        scores = jnp.where(key_mask[..., None, :], scores, jnp.finfo(jnp.float32).min)
    return jnp.einsum("...qk,...ke->...qe", jax.nn.softmax(scores).astype(value.dtype), value)


def split_heads(x: Float[Array, "*batch n c"], heads: int) -> Float[Array, "*batch heads n d"]:
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads).swapaxes(-2, -3)


def join_heads(x: Float[Array, "*batch heads n d"]) -> Float[Array, "*batch n c"]:
    *batch, heads, tokens, width = x.shape
    return x.swapaxes(-2, -3).reshape(*batch, tokens, heads * width)
