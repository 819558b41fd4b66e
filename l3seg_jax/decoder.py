"""The Language-Guided Vision Decoder (section 3.3 of the paper)."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from medseg_nn.attention import attention
from medseg_nn.conv import Conv3x3, UpConv2x2
from medseg_nn.dense import AdaptedDense, Adapter
from medseg_nn.dropout import dropout
from medseg_nn.norms import BatchNorm, LayerNorm
from medseg_nn.parameters import parameter


def add_positions(x: Float[Array, "b n c"]) -> Float[Array, "b n c"]:
    """Add sines (even channels) and cosines (odd channels) of the token's index."""
    channels = np.arange(x.shape[2])
    angles = np.arange(x.shape[1])[:, None] / 10_000 ** (channels // 2 * 2 / len(channels))
    return x + jnp.asarray(np.where(channels % 2, np.cos(angles), np.sin(angles)), x.dtype)


class GatedCrossAttention(nn.Module):
    """GL³CA. Its projections are the identity with an adapter or, without one, ordinary dense layers."""

    adapter: Adapter | None
    dtype: DTypeLike = jnp.float32
    dropout_rate: float = 0.0

    @nn.compact
    def __call__(
        self,
        tokens: Float[Array, "b n c"],
        text: Float[Array, "b l e"],
        mask: Bool[Array, "b l"],
        *,
        train: bool = False,
    ) -> Float[Array, "b n c"]:
        phi = functools.partial(
            AdaptedDense, tokens.shape[-1], self.adapter, identity=self.adapter is not None, dtype=self.dtype
        )
        alpha = parameter(self, "alpha", nn.initializers.ones, ()).astype(self.dtype)

        tokens, text = add_positions(tokens), add_positions(text)  # (12)
        query, key, value = phi(name="query")(tokens), phi(name="key")(text), phi(name="value")(text)  # (13)
        fused = attention(query, key, value, key_mask=mask)  # (15)
        gated = fused * nn.sigmoid(phi(name="gate")(fused))  # (16)
        gated = dropout(self, gated, self.dropout_rate if train else 0)
        return LayerNorm(name="norm")(tokens + alpha * gated)  # (17)


class UpBlock(nn.Module):
    """UNETR's up-block: double the resolution, join the skip, and convolve twice."""

    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, x: Float[Array, "b rows columns i"], skip: Float[Array, "b h w c"], *, train: bool = False
    ) -> Float[Array, "b h w c"]:
        _, height, width, channels = skip.shape
        # The encoder padded odd sizes before it halved them.
        x = UpConv2x2(channels, self.dtype, name="upsample")(x)[:, :height, :width]
        if x.shape[1:3] != (height, width):  # Or it is a user's own, and rounded them down.
            x = jnp.pad(x, ((0, 0), (0, height - x.shape[1]), (0, width - x.shape[2]), (0, 0)), "edge")
        x = jnp.concatenate([x, skip], axis=-1)
        for index in (1, 2):
            x = Conv3x3(channels, self.dtype, name=f"conv_{index}")(x)
            x = nn.leaky_relu(BatchNorm(name=f"norm_{index}")(x, train=train), 0.01)
        return x


class Decoder(nn.Module):
    """The encoder's stages, and a prompt's features if there are any, to logits at the first stage's size.

    Dropout acts on each fusion's gated branch, and on the features before the head.
    """

    adapter: Adapter | None
    dtype: DTypeLike = jnp.float32
    dropout_rate: float = 0.0

    @nn.compact
    def __call__(
        self,
        stages: Sequence[Float[Array, "b _h _w _c"]],
        text: Float[Array, "b l e"] | None,
        mask: Bool[Array, "b l"] | None,
        *,
        train: bool = False,
    ) -> Float[Array, "b h w"]:
        x, *skips = reversed(stages)
        for index, skip in enumerate(skips):
            if text is not None:
                fuse = GatedCrossAttention(
                    self.adapter, self.dtype, self.dropout_rate, name=f"fusion_{index}"
                )
                tokens = x.reshape(x.shape[0], -1, x.shape[-1])
                present = jnp.ones(text.shape[:2], bool) if mask is None else mask
                x = fuse(tokens, text, present, train=train).reshape(x.shape)
            x = UpBlock(self.dtype, name=f"up_{index}")(x, skip, train=train)
        x = dropout(self, x, self.dropout_rate if train else 0)
        return AdaptedDense(1, name="head")(x)[..., 0]
