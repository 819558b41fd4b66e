"""The image encoder of Segment Anything (Kirillov et al., 2023)."""

import chex
import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from medseg_nn import Adapter
from medseg_nn.conv import Conv1x1, Conv3x3, PatchEmbedding
from medseg_nn.dropout import drop_path, drop_path_rates
from medseg_nn.kernels import Backend, Backends, backend_for
from medseg_nn.mlp import Mlp
from medseg_nn.norms import LayerNorm
from medseg_nn.parameters import parameter
from medseg_nn.remat import call_rematerialised
from medseg_nn.resize import resize_channels_last
from vilmedsam_jax.config import SamConfig
from vilmedsam_jax.sam_attention import SamAttention

_NECK_EPSILON = 1e-6


class SamBlock(nn.Module):
    config: SamConfig
    windowed: bool
    adapter: Adapter | None
    dtype: DTypeLike
    backend: Backend
    drop_path_rate: float = 0.0

    @nn.compact
    def __call__(self, x: Float[Array, "b g g c"]) -> Float[Array, "b g g c"]:
        config = self.config
        attend = SamAttention(config, self.windowed, self.adapter, self.dtype, self.backend, name="attention")
        x += drop_path(self, attend(LayerNorm(config.epsilon, name="attention_norm")(x)), self.drop_path_rate)
        feed = Mlp(config.mlp_width, dtype=self.dtype, name="mlp")
        return x + drop_path(self, feed(LayerNorm(config.epsilon, name="mlp_norm")(x)), self.drop_path_rate)


class SamEncoder(nn.Module):
    """Normalised square images to a grid of features. The `adapter` goes on every query and value."""

    config: SamConfig
    adapter: Adapter | None = None
    dtype: DTypeLike = jnp.float32
    remat: bool = False
    backend: Backends = "portable"
    stochastic_depth: float = 0.0

    @nn.compact
    def __call__(self, images: Float[Array, "b s s 3"], *, train: bool = False) -> Float[Array, "b g g c"]:
        config, size = self.config, images.shape[1]
        chex.assert_shape(
            images, (None, size, size, 3), custom_message="Images are square, channel-last RGB."
        )
        x = PatchEmbedding(config.width, config.patch, self.dtype, name="patches")(images)

        grid, pretrained = x.shape[1], config.image_size // config.patch
        positions = parameter(
            self, "positions", nn.initializers.zeros, (1, pretrained, pretrained, config.width)
        )
        if grid != pretrained:
            positions = resize_channels_last(positions, (grid, grid))
        x += positions.astype(self.dtype)

        for index, rate in enumerate(drop_path_rates(self.stochastic_depth if train else 0, config.depth)):
            windowed = index not in config.global_blocks
            backend = backend_for("window_attention" if windowed else "global_attention", self.backend)
            block = SamBlock(config, windowed, self.adapter, self.dtype, backend, rate, name=f"block_{index}")
            x = call_rematerialised(block, x) if self.remat else block(x)

        x = Conv1x1(config.output_width, dtype=self.dtype, use_bias=False, name="neck_conv_1")(x)
        x = LayerNorm(_NECK_EPSILON, name="neck_norm_1")(x)
        x = Conv3x3(config.output_width, self.dtype, name="neck_conv_2")(x)
        return LayerNorm(_NECK_EPSILON, name="neck_norm_2")(x)
