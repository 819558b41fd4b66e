"""Scaled dot-product attention, with its softmax in float32."""

import functools
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from medseg_nn.kernels import Backend, library_attention, unless_refused
from medseg_nn.per_device import per_device
from medseg_nn.products import small_left_product
from medseg_nn.query_blocks import QUERY_BLOCK, map_query_blocks

# Shorter sequences, such as SAM's windows of 196 on a TPU, are left to XLA.
FEWEST_KEYS: dict[Backend, int] = {"triton": 128, "cudnn": 128, "splash": 1024}


class GridBias(NamedTuple):
    """For keys on a grid, in reading order: a term for the key's row plus one for its column."""

    rows: Float[Array, "*batch q rows"]
    columns: Float[Array, "*batch q columns"]


@jax.jit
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
    bias: Float[Array, "*#batch #q k"] | GridBias | None = None,
    key_mask: Bool[Array, "*#batch k"] | None = None,
    scale: float | None = None,
    backend: Backend = "portable",
) -> Float[Array, "*batch q e"]:
    """`softmax(scale · Q Kᵀ + bias) V` over the keys where `key_mask` is True. Heads are a batch axis.

    Without a mask or a bias array, long sequences go to the `backend`'s kernel or else in blocks of queries,
    and nothing the size of queries × keys is kept for the gradient.
    """
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    whole = bias is not None or key_mask is not None or key.shape[-2] <= QUERY_BLOCK
    if whole and not isinstance(bias, GridBias):
        weights = attention_weights(query, key, bias=bias, key_mask=key_mask, scale=scale)
        return jnp.einsum("...qk,...ke->...qe", weights.astype(value.dtype), value)
    bias = cast(GridBias | None, bias)
    if key_mask is not None:
        raise ValueError("A GridBias cannot be combined with a key_mask.")
    if backend != "portable" and query.ndim > 2 and key.shape[-2] >= FEWEST_KEYS[backend]:
        with unless_refused("attention", backend):
            return per_device(functools.partial(_fused, backend), (query * scale, key, value, bias))
    attend = _attend_to_block if key.shape[-2] > QUERY_BLOCK else _attend
    return map_query_blocks(attend, (query * scale, bias), (key, value))


def _attend(query: Array, bias: GridBias | None, key: Array, value: Array) -> Array:
    scores = jnp.einsum("...qd,...kd->...qk", query, key, preferred_element_type=jnp.float32)
    if bias:
        scores += (bias.rows[..., :, None] + bias.columns[..., None, :]).reshape(scores.shape)
    weights, total = _unnormalised_softmax(scores, -1)
    attended = jnp.matmul(weights.astype(value.dtype), value, preferred_element_type=jnp.float32)
    return (attended / total).astype(value.dtype)


def _attend_keys_first(query: Array, bias: GridBias | None, key: Array, value: Array) -> Array:
    """The same with transposed scores, which no product in the gradient then has to transpose."""
    # The barriers stop XLA from folding the small transposes into the products.
    scores = small_left_product(key, jax.lax.optimization_barrier(query.mT), jnp.float32)
    if bias:
        rows, columns = bias.rows.mT[..., :, None, :], bias.columns.mT[..., None, :, :]
        on_grid = scores.reshape(*rows.shape[:-2], *columns.shape[-2:])
        scores = (on_grid + rows + columns).reshape(scores.shape)
    weights, total = _unnormalised_softmax(scores, -2)
    attended = small_left_product(value.mT, weights.astype(value.dtype), jnp.float32)
    return jax.lax.optimization_barrier(attended / total).mT.astype(value.dtype)


def _unnormalised_softmax(scores: Array, axis: int) -> tuple[Array, Array]:
    """The weights and their sum. Dividing the attended values costs less than dividing the weights."""
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis, keepdims=True)))
    return weights, weights.sum(axis, keepdims=True)


# On a CPU, long sequences are fastest with queries first, and their gradient with keys first.
_attend_to_block = jax.custom_jvp(_attend)
_attend_to_block.defjvp(
    lambda inputs, changes: (_attend(*inputs), jax.jvp(_attend_keys_first, inputs, changes)[1])
)


def _fused(backend: Backend, query: Array, key: Array, value: Array, bias: GridBias | None) -> Array:
    if backend == "triton":
        from medseg_nn.kernels.flash_attention import flash_attention

        return flash_attention(query, key, value, bias)
    kernel = library_attention.cudnn if backend == "cudnn" else library_attention.splash
    return kernel(*_fold(query, key, bias), value)


def _fold(
    query: Float[Array, "*batch q d"], key: Float[Array, "*batch k d"], bias: GridBias | None
) -> tuple[Float[Array, "*batch q wider"], Float[Array, "*batch k wider"]]:
    """The bias as further channels: the queries carry its terms, and each key picks its row and column."""
    if bias is None:
        return query, key
    height, width = bias.rows.shape[-1], bias.columns.shape[-1]
    row, column = jnp.divmod(jnp.arange(height * width), width)
    codes = jnp.concatenate([jax.nn.one_hot(row, height), jax.nn.one_hot(column, width)], -1)
    codes = jnp.broadcast_to(codes, (*key.shape[:-1], height + width))
    return jnp.concatenate([query, *bias], -1, query.dtype), jnp.concatenate([key, codes], -1, key.dtype)


def split_heads(x: Float[Array, "*batch n c"], heads: int) -> Float[Array, "*batch heads n d"]:
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads).swapaxes(-2, -3)


def join_heads(x: Float[Array, "*batch heads n d"]) -> Float[Array, "*batch n c"]:
    *batch, heads, tokens, width = x.shape
    return x.swapaxes(-2, -3).reshape(*batch, tokens, heads * width)
