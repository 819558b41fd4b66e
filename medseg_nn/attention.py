"""Scaled dot-product attention, with its softmax in float32."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from medseg_nn.per_device import per_device

_QUERY_BLOCK = 256


def attention_weights(
    query: Float[Array, "*batch q d"],
    key: Float[Array, "*batch k d"],
    *,
    bias: Float[Array, "*#batch #q k"] | None = None,
    key_mask: Bool[Array, "*#batch k"] | None = None,
    scale: float | None = None,
) -> Float[Array, "*batch q k"]:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = jnp.einsum("...qd,...kd->...qk", query * scale, key, preferred_element_type=jnp.float32)
    if bias is not None:
        scores += bias
    if key_mask is not None:
        scores = jnp.where(key_mask[..., None, :], scores, jnp.finfo(jnp.float32).min)
    return jax.nn.softmax(scores)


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
    weights = attention_weights(query, key, bias=bias, key_mask=key_mask, scale=scale)
    return jnp.einsum("...qk,...ke->...qe", weights.astype(value.dtype), value)


def map_query_blocks(
    attend: Callable[..., Array],
    per_query: tuple[Shaped[Array, "*batch q _"], ...],
    shared: tuple[Shaped[Array, "*batch _ _"], ...],
) -> Float[Array, "*batch q e"]:
    """`attend(*per_query, *shared)`, a block of queries at a time.

    The backward pass recomputes each block, so nothing the size of queries × keys is ever held.
    """
    count = per_query[0].shape[-2]
    if count <= _QUERY_BLOCK:
        return attend(*per_query, *shared)

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -count % _QUERY_BLOCK), (0, 0)])
        return jnp.moveaxis(x.reshape(*x.shape[:-2], -1, _QUERY_BLOCK, x.shape[-1]), -3, 0)

    def all_heads(per_query: tuple[Array, ...], shared: tuple[Array, ...]) -> Array:
        recomputed = jax.checkpoint(attend, prevent_cse=False)
        blocks = jax.lax.map(lambda block: recomputed(*block, *shared), jax.tree.map(split, per_query))
        blocks = jnp.moveaxis(blocks, 0, -3)
        return blocks.reshape(*blocks.shape[:-3], -1, blocks.shape[-1])[..., :count, :]

    def head_by_head(*operands: tuple[Array, ...]) -> Array:
        heads = jax.tree.map(lambda x: x.reshape(-1, *x.shape[-2:]), operands)
        return jax.lax.map(lambda head: all_heads(*head), heads).reshape(*operands[0][0].shape[:-1], -1)

    # One head's block of scores fits a CPU's cache; an accelerator wants all the work it can get.
    by_platform = functools.partial(jax.lax.platform_dependent, cpu=head_by_head, default=all_heads)
    return (
        per_device(by_platform, (per_query, shared))
        if per_query[0].ndim > 2
        else all_heads(per_query, shared)
    )


def attention_in_blocks(
    query: Float[Array, "*batch q d"], key: Float[Array, "*batch k d"], value: Float[Array, "*batch k e"]
) -> Float[Array, "*batch q e"]:
    return map_query_blocks(attention, (query,), (key, value))


def split_heads(x: Float[Array, "*batch n c"], heads: int) -> Float[Array, "*batch heads n d"]:
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads).swapaxes(-2, -3)


def join_heads(x: Float[Array, "*batch heads n d"]) -> Float[Array, "*batch n c"]:
    *batch, heads, tokens, width = x.shape
    return x.swapaxes(-2, -3).reshape(*batch, tokens, heads * width)
