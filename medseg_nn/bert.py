"""BERT; DistilBERT, which has no token types; and RoBERTa, whose positions start at an offset."""

import dataclasses
import functools

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from medseg_nn.attention import attention
from medseg_nn.mlp import Mlp
from medseg_nn.multi_head import MultiHeadAttention
from medseg_nn.norms import LayerNorm


@dataclasses.dataclass(frozen=True)
class BertConfig:
    """The defaults are ClinicalBERT's.

    `max_length` is the number of tokens that it reads. The table of positions has `position_offset` further
    rows before theirs: RoBERTa counts on from its padding token's id, which makes that 2.
    """

    vocabulary: int = 119_547
    width: int = 768
    depth: int = 6
    heads: int = 12
    mlp_width: int = 3072
    max_length: int = 512
    token_types: int = 0
    epsilon: float = 1e-12
    position_offset: int = 0


class BertBlock(nn.Module):
    config: BertConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Float[Array, "b l c"], mask: Bool[Array, "b l"]) -> Float[Array, "b l c"]:
        config = self.config
        self_attention = MultiHeadAttention(config.width, config.heads, dtype=self.dtype)
        nn.share_scope(self, self_attention)
        attended = self_attention(x, x, functools.partial(attention, key_mask=mask[:, None]))
        x = LayerNorm(config.epsilon, name="attention_norm")(x + attended)
        fed = Mlp(config.mlp_width, dtype=self.dtype, name="mlp")(x)
        return LayerNorm(config.epsilon, name="mlp_norm")(x + fed)


class Bert(nn.Module):
    """Token ids, padded on the right, to the last layer's features. `mask` is False at padding."""

    config: BertConfig
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, ids: Int[Array, "b l"], mask: Bool[Array, "b l"] | None = None
    ) -> Float[Array, "b l c"]:
        config, length = self.config, ids.shape[1]
        if length > config.max_length:
            raise ValueError(f"{length} tokens exceed the text encoder's {config.max_length} positions.")
        mask = jnp.ones(ids.shape, bool) if mask is None else mask

        x = nn.Embed(config.vocabulary, config.width, name="words")(ids)
        first = config.position_offset
        x += nn.Embed(first + config.max_length, config.width, name="positions")(
            jnp.arange(first, first + length)
        )
        if config.token_types:
            x += nn.Embed(config.token_types, config.width, name="token_types")(jnp.zeros(1, int))
        x = LayerNorm(config.epsilon, name="embedding_norm")(x).astype(self.dtype)
        for index in range(config.depth):
            x = BertBlock(config, self.dtype, name=f"block_{index}")(x, mask)
        return x
