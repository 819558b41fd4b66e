"""Swin's attention within shifted windows: dot products in V1, scaled cosines in V2."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from l3seg_jax.config import SwinConfig
from l3seg_jax.offsets import log_spaced_offsets, offset_index
from medseg_nn.dense import AdaptedDense, Adapter
from medseg_nn.kernels import Backend
from medseg_nn.parameters import parameter
from medseg_nn.window_attention import attend_in_windows
from medseg_nn.windows import Windows

# `transformers` adds its mask of −100 twice in V2, where cosine scores reach ±100.
_SHIFT_PENALTY = {1: -100.0, 2: -200.0}


def windows_of(config: SwinConfig, stage: int, shifted: bool, height: int, width: int) -> Windows:
    """As in `transformers`, V1 fits its windows to the input and V2 to its pretraining size."""
    pretrained_side = config.image_size // config.patch // 2**stage
    side = min(height, width) if config.version == 1 else pretrained_side
    shift = config.window // 2 if shifted and side > config.window else 0
    return Windows(height, width, min(side, config.window), shift)


class WindowAttention(nn.Module):
    config: SwinConfig
    stage: int
    shifted: bool
    adapter: Adapter | None
    dtype: DTypeLike
    backend: Backend = "portable"

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b h w c"]:
        config, heads = self.config, self.config.heads[self.stage]
        windows = windows_of(config, self.stage, self.shifted, *x.shape[1:3])
        dense = functools.partial(AdaptedDense, x.shape[-1], self.adapter, dtype=self.dtype)

        # Projecting first spares the padding, which is up to a quarter of all tokens.
        projections = (
            dense(config.qkv_bias, name="query"),
            dense(config.qkv_bias and config.version == 1, name="key"),
            dense(config.qkv_bias, name="value"),
        )
        maps = tuple(project(x) for project in projections)
        temperature = None
        if config.version == 2:
            logit_scale = parameter(
                self, "logit_scale", nn.initializers.constant(math.log(10)), (heads, 1, 1)
            )
            temperature = jnp.exp(jnp.minimum(logit_scale, math.log(100)))
        attended = attend_in_windows(
            maps,
            tuple(project.at_zero() for project in projections),
            self._position_bias(windows.size, heads),
            temperature,
            windows=windows,
            penalty=_SHIFT_PENALTY[config.version],
            backend=self.backend,
        )
        return dense(name="output")(attended)

    def _position_bias(self, window: int, heads: int) -> Float[Array, "heads t t"]:
        config = self.config
        if config.version == 1:
            shape = ((2 * config.window - 1) ** 2, heads)
            table = parameter(self, "position_table", nn.initializers.normal(0.02), shape)
            return table.T[:, offset_index(window, config.window)]
        pretrained_window = config.pretrained_windows[self.stage] if config.pretrained_windows else 0
        offsets = log_spaced_offsets(window, pretrained_window or window)
        dense = functools.partial(nn.Dense, precision=jax.lax.Precision.HIGHEST)
        hidden = nn.relu(dense(512, name="position_hidden")(jnp.asarray(offsets)))
        table = 16 * nn.sigmoid(dense(heads, use_bias=False, name="position_output")(hidden))
        return table.T[:, offset_index(window, window)]
