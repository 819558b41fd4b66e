"""Attention with its four projections."""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from medseg_nn.attention import attention, attention_weights, join_heads, split_heads
from medseg_nn.dense import AdaptedDense, Adapter

Attend = Callable[[Array, Array, Array], Array]


class MultiHeadAttention(nn.Module):
    """The heads share `inner_width` channels, which is `width` unless given."""

    width: int
    heads: int
    inner_width: int | None = None
    dtype: DTypeLike = jnp.float32
    adapter: Adapter | None = None

    def setup(self) -> None:
        inner_width = self.inner_width or self.width
        self.query = AdaptedDense(inner_width, self.adapter, dtype=self.dtype)
        self.key = AdaptedDense(inner_width, self.adapter, dtype=self.dtype)
        self.value = AdaptedDense(inner_width, self.adapter, dtype=self.dtype)
        self.output = AdaptedDense(self.width, self.adapter, dtype=self.dtype)

    def __call__(
        self, x: Float[Array, "b q c"], context: Float[Array, "b k c"], attend: Attend = attention
    ) -> Float[Array, "b q c"]:
        """`attend` takes the heads' queries, keys and values, and applies any mask."""
        projected = self.query(x), self.key(context), self.value(context)
        return self.output(join_heads(attend(*(split_heads(p, self.heads) for p in projected))))

    def weights(self, x: Float[Array, "b n c"]) -> Float[Array, "b heads n n"]:
        """How much each token of `x` attends to each."""
        return attention_weights(split_heads(self.query(x), self.heads), split_heads(self.key(x), self.heads))
