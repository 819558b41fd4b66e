"""A simple feature pyramid after ViTDet's (Li et al., 2022), for encoders that give one map."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from medseg_nn.conv import Conv1x1, UpConv2x2
from medseg_nn.mlp import gelu
from medseg_nn.norms import LayerNorm


class FeaturePyramid(nn.Module):
    """One map to four stages, at 4, 2, 1 and ½ times its size and 1, 2, 4 and 8 times `width` channels.

    ViTDet's 3 × 3 convolutions are left out, since the decoder convolves each stage anyway.
    """

    width: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> tuple[Float[Array, "b _h _w _c"], ...]:
        def stage(index: int, conv: type[Conv1x1 | UpConv2x2], source: Array) -> Array:
            projected = conv(self.width << index, dtype=self.dtype, name=f"conv_{index}")(source)
            return LayerNorm(name=f"norm_{index}")(projected)

        doubled = stage(1, UpConv2x2, x)
        pooled = nn.max_pool(x, (2, 2), (2, 2), padding="SAME")
        return stage(0, UpConv2x2, gelu(doubled)), doubled, stage(2, Conv1x1, x), stage(3, Conv1x1, pooled)
