"""Attention within shifted windows (Liu et al., 2021), between maps that are already projected."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from medseg_nn.attention import attention, join_heads, split_heads
from medseg_nn.kernels import Backend, unless_refused
from medseg_nn.per_device import per_device
from medseg_nn.windows import Windows


def attend_in_windows(
    maps: tuple[Float[Array, "b h w c"], ...],
    paddings: tuple[Float[Array, "c"], ...],
    bias: Float[Array, "heads t t"],
    temperature: Float[Array, "heads 1 1"] | None,
    *,
    windows: Windows,
    penalty: float,
    backend: Backend = "portable",
) -> Float[Array, "b h w c"]:
    """`maps` are the queries, keys and values, and `paddings` stand in for them beyond the edges.

    With a `temperature`, scores are cosines times it. Tokens that only the shift brought together get the
    `penalty` added to theirs.
    """
    if backend == "triton":
        with unless_refused("window attention", backend):
            from medseg_nn.kernels.window_attention import window_attention

            fused = functools.partial(window_attention, windows=windows, penalty=penalty)
            return per_device(fused, (maps,), paddings, bias, temperature)

    query, key, value = (
        split_heads(windows.split(x, padding), len(bias)) for x, padding in zip(maps, paddings, strict=True)
    )
    if temperature is not None:
        query, key = (_unit(query) * temperature).astype(value.dtype), _unit(key).astype(value.dtype)
    if windows.shift:
        regions = jnp.asarray(windows.regions())
        bias = bias + jnp.where(regions[:, None, :, None] != regions[:, None, None, :], penalty, 0.0)
    attended = attention(query, key, value, bias=bias, scale=None if temperature is None else 1.0)
    return windows.join(join_heads(attended))


@jax.jit
def _unit(x: Float[Array, "*batch d"]) -> Float[Array, "*batch d"]:
    """Clamped under the root: padded keys are exactly zero, where a norm has no gradient."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(-1, keepdims=True), 1e-24))
