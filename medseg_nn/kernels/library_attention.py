"""The fused kernels for `softmax(Q Kᵀ) V` that JAX ships."""

import math

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn_rules
from jaxtyping import Array, Float

_CUDNN_CHANNELS, _CUDNN_WIDEST = 8, 128
_TPU_LANES, _SPLASH_BLOCK = 128, 512


def cudnn(
    query: Float[Array, "*batch heads q d"],
    key: Float[Array, "*batch heads k d"],
    value: Float[Array, "*batch heads k e"],
) -> Float[Array, "*batch heads q e"]:
    """It needs 16-bit inputs, and heads of at most 128 channels, or 256 on Hopper."""
    width = max(query.shape[-1], value.shape[-1])
    width += -width % _CUDNN_CHANNELS
    # JAX would let them pass, and the gradient would then fail to compile.
    if width > _CUDNN_WIDEST and cudnn_rules.check_compute_capability("10.0"):
        raise NotImplementedError(f"After Hopper it takes heads of {_CUDNN_WIDEST} channels, not {width}.")

    def arrange(x: Array) -> Float[Array, "b tokens heads width"]:
        x = x.reshape(-1, *x.shape[-3:]).swapaxes(1, 2)
        return jnp.pad(x, [(0, 0)] * 3 + [(0, width - x.shape[-1])])

    attended = jax.nn.dot_product_attention(
        arrange(query), arrange(key), arrange(value), scale=1.0, implementation="cudnn"
    )
    return attended[..., : value.shape[-1]].swapaxes(1, 2).reshape(*query.shape[:-1], -1)


def splash(
    query: Float[Array, "*batch q d"],
    key: Float[Array, "*batch k d"],
    value: Float[Array, "*batch k e"],
    *,
    interpret: bool = False,
) -> Float[Array, "*batch q e"]:
    """The TPU's flash attention. With `interpret` it runs anywhere, slowly."""
    from jax.experimental.pallas.ops.tpu import splash_attention as kernels  # Slow to import.

    queries, keys = query.shape[-2], key.shape[-2]
    if queries % _TPU_LANES or keys % _TPU_LANES:
        raise NotImplementedError(f"Its lengths must be multiples of {_TPU_LANES}, not {queries} and {keys}.")
    block = math.gcd(queries, keys, _SPLASH_BLOCK)
    sizes = kernels.BlockSizes(
        block, block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block
    )
    heads = [x.reshape(-1, *x.shape[-2:]) for x in (query, key, value)]
    mask = kernels.MultiHeadMask([kernels.FullMask((queries, keys))] * len(heads[0]))
    kernel = kernels.make_splash_mha_single_device(mask, block_sizes=sizes, interpret=interpret)
    return kernel(*heads).reshape(*query.shape[:-1], -1)
