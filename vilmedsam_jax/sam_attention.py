"""SAM's attention: in windows or global, with a position bias that separates into rows and columns."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from medseg_nn import AdaptedDense, Adapter, attention, resize_bilinear
from medseg_nn.attention import GridBias, join_heads, split_heads
from medseg_nn.kernels import Backend
from medseg_nn.parameters import parameter
from medseg_nn.windows import Windows
from vilmedsam_jax.config import SamConfig


class SamAttention(nn.Module):
    config: SamConfig
    windowed: bool
    adapter: Adapter | None
    dtype: DTypeLike
    backend: Backend

    @nn.compact
    def __call__(self, x: Float[Array, "b g g c"]) -> Float[Array, "b g g c"]:
        config, grid = self.config, x.shape[1]
        side = config.window if self.windowed else grid
        windows = Windows(grid, grid, side)

        def project(name: str, adapter: Adapter | None) -> Float[Array, "b windows heads t d"]:
            # SAM pads with zeros and then projects; padding with the projection of zero saves that work.
            dense = AdaptedDense(config.width, adapter, dtype=self.dtype, name=name)
            return split_heads(windows.split(dense(x), dense.at_zero()), config.heads)

        query, key, value = (
            project("query", self.adapter),
            project("key", None),
            project("value", self.adapter),
        )
        query_grid = query.reshape(*query.shape[:-2], side, side, -1)
        biases = (
            jnp.einsum(
                equation, query_grid, self._offset_vectors(name, side), preferred_element_type=jnp.float32
            ).reshape(*query.shape[:-1], side)
            for name, equation in (
                ("row_offsets", "...yxd,ykd->...yxk"),
                ("column_offsets", "...yxd,xkd->...yxk"),
            )
        )
        attended = attention(query, key, value, bias=GridBias(*biases), backend=self.backend)
        return AdaptedDense(config.width, dtype=self.dtype, name="output")(windows.join(join_heads(attended)))

    def _offset_vectors(self, name: str, side: int) -> Float[Array, "side side d"]:
        """The learnt vector for each pair of a query's and a key's place along one axis."""
        config = self.config
        pretrained_side = config.window if self.windowed else config.image_size // config.patch
        head_width = config.width // config.heads
        table = parameter(self, name, nn.initializers.zeros, (2 * pretrained_side - 1, head_width))
        if side != pretrained_side:
            table = resize_bilinear(table, (2 * side - 1, head_width))
        places = np.arange(side)
        return jnp.asarray(table, self.dtype)[places[:, None] - places + side - 1]
