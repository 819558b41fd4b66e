"""The U-Net (Ronneberger, Fischer and Brox), with padded convolutions and batch norm."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from medseg_nn.conv import Conv1x1, Conv3x3, UpConv2x2
from medseg_nn.norms import BatchNorm


class DoubleConv(nn.Module):
    features: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Float[Array, "b h w i"], train: bool) -> Float[Array, "b h w o"]:
        for index in (1, 2):
            x = Conv3x3(self.features, self.dtype, name=f"conv_{index}")(x)
            x = nn.relu(BatchNorm(name=f"norm_{index}")(x, train=train))
        return x


class UNet(nn.Module):
    """Normalised images of any size to float32 logits. Each of `depth` levels doubles the `width`."""

    width: int = 16
    depth: int = 4
    dropout: float = 0.0
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"], *, train: bool = False) -> Float[Array, "b h w"]:
        skips = []
        for level in range(self.depth):
            skips.append(DoubleConv(self.width << level, self.dtype, name=f"down_{level}")(x, train))
            x = _halve(skips[-1])
        x = DoubleConv(self.width << self.depth, self.dtype, name="bottom")(x, train)
        x = nn.Dropout(self.dropout, deterministic=not train)(x)
        for level, skip in reversed(list(enumerate(skips))):
            _, height, width, features = skip.shape
            x = UpConv2x2(features, self.dtype, name=f"upsample_{level}")(x)[:, :height, :width]
            x = DoubleConv(features, self.dtype, name=f"up_{level}")(jnp.concatenate([x, skip], -1), train)
        return Conv1x1(1, name="head")(x)[..., 0]


def _halve(x: Float[Array, "b h w c"]) -> Float[Array, "b rows columns c"]:
    """2 × 2 max pooling of values that are not negative. An odd side is padded."""
    x = jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, x.shape[2] % 2), (0, 0)))
    return x.reshape(len(x), x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1).max((2, 4))
