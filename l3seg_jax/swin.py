"""The Swin Transformer, V1 and V2, with an optional adapter on every projection."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from l3seg_jax.config import SwinConfig
from l3seg_jax.window_attention import WindowAttention
from medseg_nn.conv import PatchEmbedding
from medseg_nn.dense import AdaptedDense, Adapter
from medseg_nn.dropout import drop_path, drop_path_rates
from medseg_nn.kernels import Backend
from medseg_nn.mlp import Mlp
from medseg_nn.norms import LayerNorm
from medseg_nn.remat import call_rematerialised


class SwinFeatures(NamedTuple):
    """Each stage's output before patch merging (equation 7), and the last of them after the final norm."""

    stages: tuple[Float[Array, "b _h _w _c"], ...]
    final: Float[Array, "b h w c"]


class SwinBlock(nn.Module):
    config: SwinConfig
    stage: int
    shifted: bool
    adapter: Adapter | None
    dtype: DTypeLike
    backend: Backend = "portable"
    drop_path_rate: float = 0.0

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h w c"]:
        config = self.config
        attend = WindowAttention(
            config, self.stage, self.shifted, self.adapter, self.dtype, self.backend, name="attention"
        )
        mlp = Mlp(int(config.mlp_ratio * x.shape[-1]), self.adapter, self.dtype, name="mlp")
        for branch, name in ((attend, "attention_norm"), (mlp, "mlp_norm")):
            norm = LayerNorm(config.epsilon, name=name)
            residual = branch(norm(x)) if config.version == 1 else norm(branch(x))
            x += drop_path(self, residual, self.drop_path_rate)
        return x


class PatchMerging(nn.Module):
    version: int
    adapter: Adapter | None
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b rows columns 2*c"]:
        batch, height, width, channels = x.shape
        x = jnp.pad(x, ((0, 0), (0, height % 2), (0, width % 2), (0, 0)))
        rows, columns = x.shape[1] // 2, x.shape[2] // 2
        # Pretrained weights expect each 2 × 2 block column by column.
        x = x.reshape(batch, rows, 2, columns, 2, channels).transpose(0, 1, 3, 4, 2, 5)
        x = x.reshape(batch, rows, columns, 4 * channels)
        reduce = AdaptedDense(2 * channels, self.adapter, use_bias=False, dtype=self.dtype, name="reduction")
        norm = LayerNorm(name="norm")
        return reduce(norm(x)) if self.version == 1 else norm(reduce(x))


class Swin(nn.Module):
    """Normalised RGB images of any size to feature maps. `backend` is that of the window attention."""

    config: SwinConfig
    adapter: Adapter | None = None
    dtype: DTypeLike = jnp.float32
    remat: bool = False
    backend: Backend = "portable"
    stochastic_depth: float = 0.0

    @nn.compact
    def __call__(self, images: Float[Array, "b h w 3"], *, train: bool = False) -> SwinFeatures:
        config = self.config
        x = PatchEmbedding(config.width, config.patch, self.dtype, name="patches")(images)
        x = LayerNorm(name="embedding_norm")(x)
        rates = iter(drop_path_rates(self.stochastic_depth if train else 0, sum(config.depths)))
        stages = []
        for stage, depth in enumerate(config.depths):
            if stage:
                x = PatchMerging(config.version, self.adapter, self.dtype, name=f"merge_{stage - 1}")(x)
            for index in range(depth):
                name = f"stage_{stage}_block_{index}"
                block = SwinBlock(
                    config,
                    stage,
                    index % 2 == 1,
                    self.adapter,
                    self.dtype,
                    self.backend,
                    next(rates),
                    name=name,
                )
                x = call_rematerialised(block, x) if self.remat else block(x)
            stages.append(x)
        return SwinFeatures(tuple(stages), LayerNorm(config.epsilon, name="final_norm")(x))
