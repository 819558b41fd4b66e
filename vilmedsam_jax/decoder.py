"""The Bidirectional Interaction Decoder."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from medseg_nn.attention import attention
from medseg_nn.conv import Conv1x1, Conv3x3
from medseg_nn.doubled_conv import DoubledConv3x3
from medseg_nn.dropout import dropout
from medseg_nn.kernels import Backend
from medseg_nn.mlp import Mlp
from medseg_nn.multi_head import MultiHeadAttention
from medseg_nn.norms import BatchNorm, LayerNorm
from vilmedsam_jax.config import DecoderConfig

_activation = functools.partial(jax.nn.leaky_relu, negative_slope=0.01)


class MapEmbedding(nn.Module):
    """A map and its refinement to the position prompt `P`."""

    width: int
    mlp_width: int
    dtype: DTypeLike
    dropout_rate: float

    @nn.compact
    def __call__(self, maps: Float[Array, "b 2 g g"], *, train: bool) -> Float[Array, "b g g c"]:
        x = jnp.moveaxis(LayerNorm(axes=3, name="input_norm")(maps), 1, -1)
        for index, width in ((1, self.width // 4), (2, self.width // 2)):
            x = jax.nn.relu(Conv3x3(width, self.dtype, use_bias=True, name=f"conv_{index}")(x))
            x = BatchNorm(per_image=True, name=f"norm_{index}")(x, train=train)
        x = jax.nn.relu(Conv1x1(self.width, dtype=self.dtype, name="conv_3")(x))
        x = LayerNorm(name="norm_3")(x)
        fed = Mlp(self.mlp_width, dtype=self.dtype, activation=_activation, name="mlp")(x)
        return LayerNorm(name="mlp_norm")(x + dropout(self, fed, self.dropout_rate))


class Upscaling(nn.Module):
    """Features to float32 logits on a grid four times as fine."""

    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Float[Array, "b g g c"]) -> Float[Array, "b 4*g 4*g"]:
        width = x.shape[-1]
        x = _activation(DoubledConv3x3(width // 2, self.dtype, name="conv_1")(x))
        x = _activation(Conv3x3(width // 4, self.dtype, use_bias=True, name="conv_2")(x))
        x = _activation(LayerNorm(1e-6, name="norm")(x))
        x = _activation(DoubledConv3x3(width // 8, self.dtype, name="conv_3")(x))
        return Conv1x1(1, name="head")(x)[..., 0]


class Decoder(nn.Module):
    """SAM's features `F` attend to the prompt `P`, the result attends back to `F`, and both are upscaled."""

    config: DecoderConfig
    interaction: bool = True
    dtype: DTypeLike = jnp.float32
    backend: Backend = "portable"
    dropout_rate: float = 0.0

    @nn.compact
    def __call__(
        self,
        features: Float[Array, "b g g c"],
        maps: Float[Array, "b g g"],
        refined: Float[Array, "b g g"],
        *,
        train: bool = False,
    ) -> Float[Array, "b 4*g 4*g"]:
        config, (batch, *_, width) = self.config, features.shape
        features = features.astype(self.dtype)
        both_maps = jnp.stack([maps, refined], axis=1).astype(jnp.float32)
        rate = self.dropout_rate if train else 0
        prompt = MapEmbedding(width, config.mlp_width, self.dtype, rate, name="prompt")(
            both_maps, train=train
        )
        if not self.interaction:
            return Upscaling(self.dtype, name="upscaling_1")(features + prompt)

        def cross_attention(index: int, x: Array, context: Array) -> Float[Array, "b g g c"]:
            attend = MultiHeadAttention(
                width, config.heads, config.attention_width, self.dtype, name=f"attention_{index}"
            )
            attended = attend(
                x.reshape(batch, -1, width),
                context.reshape(batch, -1, width),
                functools.partial(attention, backend=self.backend),
            )
            return LayerNorm(name=f"attention_norm_{index}")(
                x + dropout(self, attended.reshape(x.shape), rate)
            )

        q = cross_attention(1, features, prompt)
        fed = Mlp(config.mlp_width, dtype=self.dtype, activation=_activation, name="mlp")(q)
        m = LayerNorm(name="mlp_norm")(q + dropout(self, fed, rate))
        k = cross_attention(2, m, features)
        return Upscaling(self.dtype, name="upscaling_1")(q) + Upscaling(self.dtype, name="upscaling_2")(k)
