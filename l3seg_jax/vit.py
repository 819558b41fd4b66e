"""The plain Vision Transformer, and DINOv2's, with an optional adapter on every projection."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from l3seg_jax.config import PlainVitConfig
from medseg_nn.conv import PatchEmbedding
from medseg_nn.dense import Adapter
from medseg_nn.dropout import drop_path_rates
from medseg_nn.norms import LayerNorm
from medseg_nn.parameters import parameter
from medseg_nn.pre_norm import PreNormBlock
from medseg_nn.remat import call_rematerialised
from medseg_nn.resize import resize_bicubic

_EMBEDDING_INIT = nn.initializers.normal(0.02)


class PlainVit(nn.Module):
    """Normalised RGB images of any size to a map of their patches' features, after the final norm.

    As in `transformers`, pixels beyond the last whole patch are ignored.
    """

    config: PlainVitConfig
    adapter: Adapter | None = None
    dtype: DTypeLike = jnp.float32
    remat: bool = False
    stochastic_depth: float = 0.0

    @nn.compact
    def __call__(
        self, images: Float[Array, "b h w 3"], *, train: bool = False
    ) -> Float[Array, "b rows columns c"]:
        config, (batch, height, width, _) = self.config, images.shape
        rows, columns = height // config.patch, width // config.patch
        if not rows or not columns:
            raise ValueError(f"An image of {height} × {width} holds no patch of {config.patch} pixels.")
        embed = PatchEmbedding(config.width, config.patch, self.dtype, name="patches")
        x = self._tokens(embed(images[:, : rows * config.patch, : columns * config.patch]))

        layer_scale = config.kind != "vit"
        for index, rate in enumerate(drop_path_rates(self.stochastic_depth if train else 0, config.depth)):
            block = PreNormBlock(
                config,
                dtype=self.dtype,
                adapter=self.adapter,
                layer_scale=layer_scale,
                drop_path_rate=rate,
                name=f"block_{index}",
            )
            x = call_rematerialised(block, x) if self.remat else block(x)
        x = LayerNorm(config.epsilon, name="final_norm")(x)
        return x[:, 1 + config.registers :].reshape(batch, rows, columns, config.width)

    def _tokens(self, patches: Float[Array, "b rows columns c"]) -> Float[Array, "b n c"]:
        """The class token, any registers, and the patches. All but the registers have positions."""
        config, (batch, rows, columns, width) = self.config, patches.shape
        side = config.image_size // config.patch
        positions = parameter(self, "positions", _EMBEDDING_INIT, (1 + side**2, width))
        grid = positions[1:].reshape(side, side, width)
        if (rows, columns) != (side, side):
            grid = resize_bicubic(grid, (rows, columns), antialias=config.kind == "dinov2_with_registers")

        leading = parameter(self, "class_token", _EMBEDDING_INIT, (width,)) + positions[:1]
        if config.registers:
            registers = parameter(self, "registers", _EMBEDDING_INIT, (config.registers, width))
            leading = jnp.concatenate([leading, registers])
        placed = (patches + grid).reshape(batch, rows * columns, width)
        return jnp.concatenate([jnp.broadcast_to(leading, (batch, *leading.shape)), placed], 1, self.dtype)
