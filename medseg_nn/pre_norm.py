"""The block of a ViT, and of CLIP's text tower: a norm before attention, and another before the MLP."""

from collections.abc import Callable
from typing import Protocol

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from medseg_nn.attention import attention
from medseg_nn.dense import Adapter
from medseg_nn.dropout import drop_path
from medseg_nn.mlp import Mlp, gelu
from medseg_nn.multi_head import Attend, MultiHeadAttention
from medseg_nn.norms import LayerNorm
from medseg_nn.parameters import parameter


class BlockSizes(Protocol):
    @property
    def width(self) -> int: ...
    @property
    def heads(self) -> int: ...
    @property
    def mlp_width(self) -> int: ...
    @property
    def epsilon(self) -> float: ...


class PreNormBlock(nn.Module):
    """The `adapter` goes on all six projections. `layer_scale` gives each branch a gain for each channel."""

    sizes: BlockSizes
    activation: Callable[[Array], Array] = gelu
    dtype: DTypeLike = jnp.float32
    adapter: Adapter | None = None
    layer_scale: bool = False
    drop_path_rate: float = 0.0

    def setup(self) -> None:
        sizes = self.sizes
        self.attention_norm = LayerNorm(sizes.epsilon)
        self.attention = MultiHeadAttention(sizes.width, sizes.heads, dtype=self.dtype, adapter=self.adapter)
        self.mlp_norm = LayerNorm(sizes.epsilon)
        self.mlp = Mlp(sizes.mlp_width, self.adapter, self.dtype, self.activation)
        self.attention_gain, self.mlp_gain = (
            parameter(self, name, nn.initializers.ones, (sizes.width,)) if self.layer_scale else None
            for name in ("attention_gain", "mlp_gain")
        )

    def __call__(
        self, x: Float[Array, "b n c"], attend: Attend = attention, *, outputs: int | None = None
    ) -> Float[Array, "b outputs c"]:
        """With `outputs`, only that many leading tokens are computed, though they attend to all."""

        def residual(branch: Array, gain: Array | None) -> Array:
            scaled = branch if gain is None else branch * gain.astype(branch.dtype)
            return drop_path(self, scaled, self.drop_path_rate)

        normed = self.attention_norm(x)
        x = x[:, :outputs] + residual(
            self.attention(normed[:, :outputs], normed, attend), self.attention_gain
        )
        return x + residual(self.mlp(self.mlp_norm(x)), self.mlp_gain)

    def attention_weights(self, x: Float[Array, "b n c"]) -> Float[Array, "b heads n n"]:
        return self.attention.weights(self.attention_norm(x))
