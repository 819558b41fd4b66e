"""The vision tower of both CLIPs, and the text tower of each."""

import functools

import chex
import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from medseg_nn import AdaptedDense, Bert, attention
from medseg_nn.conv import PatchEmbedding
from medseg_nn.mlp import gelu, quick_gelu
from medseg_nn.norms import LayerNorm
from medseg_nn.parameters import parameter
from medseg_nn.pre_norm import PreNormBlock
from vilmedsam_jax.config import ClipConfig

_ACTIVATIONS = {"gelu": gelu, "quick_gelu": quick_gelu}
_EMBEDDING_INIT = nn.initializers.normal(0.02)


class VisionTower(nn.Module):
    """A ViT that can be stopped after any block and resumed. Its class token comes first."""

    config: ClipConfig
    dtype: DTypeLike

    def setup(self) -> None:
        config, sizes = self.config, self.config.vision
        biomed, tokens = config.kind == "biomed", 1 + (sizes.image_size // sizes.patch) ** 2
        self.patches = PatchEmbedding(sizes.width, sizes.patch, self.dtype, use_bias=biomed)
        self.class_token = parameter(self, "class_token", _EMBEDDING_INIT, (sizes.width,))
        self.positions = parameter(self, "positions", _EMBEDDING_INIT, (tokens, sizes.width))
        self.embedding_norm = None if biomed else LayerNorm(sizes.epsilon)
        self.block = [
            PreNormBlock(sizes, _ACTIVATIONS[config.activation], self.dtype) for _ in range(sizes.depth)
        ]
        self.final_norm = LayerNorm(sizes.epsilon)
        self.projection = AdaptedDense(config.embedding_width, use_bias=False, dtype=self.dtype)

    def until(self, images: Float[Array, "b s s 3"], layer: int) -> Float[Array, "b n c"]:
        x = self._embed(images)
        for block in self.block[: layer + 1]:
            x = block(x)
        return x

    def after(self, x: Float[Array, "b n c"], layer: int) -> Float[Array, "b e"]:
        x = x.astype(self.dtype)
        for block in self.block[layer + 1 :]:
            x = block(x, outputs=1 if block is self.block[-1] else None)
        return self.projection(self.final_norm(x[:, 0]))

    def __call__(self, images: Float[Array, "b s s 3"]) -> Float[Array, "b e"]:
        return self.after(self._embed(images), -1)

    def mean_attention(self, images: Float[Array, "b s s 3"]) -> list[Float[Array, "b n n"]]:
        x, weights = self._embed(images), []
        for block in self.block:
            weights.append(block.attention_weights(x).mean(1))
            x = block(x)
        return weights

    def _embed(self, images: Float[Array, "b s s 3"]) -> Float[Array, "b n c"]:
        size, width = self.config.vision.image_size, self.config.vision.width
        chex.assert_shape(images, (None, size, size, 3), custom_message="Images are channel-last RGB.")
        patches = self.patches(images).reshape(len(images), -1, width)
        class_tokens = jnp.broadcast_to(self.class_token, (len(images), 1, width))
        x = jnp.concatenate([class_tokens, patches], axis=1) + self.positions
        return (x if self.embedding_norm is None else self.embedding_norm(x)).astype(self.dtype)


class CausalTextTower(nn.Module):
    """OpenAI's. It is read at the first end token, which sees no padding and so needs no mask."""

    config: ClipConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(self, ids: Int[Array, "b l"], mask: Bool[Array, "b l"] | None) -> Float[Array, "b e"]:
        config, sizes, length = self.config, self.config.text, ids.shape[1]
        if length > sizes.max_length:
            raise ValueError(f"{length} tokens exceed the text encoder's {sizes.max_length} positions.")
        x = nn.Embed(sizes.vocabulary, sizes.width, name="words")(ids)
        x += nn.Embed(sizes.max_length, sizes.width, name="positions")(jnp.arange(length))
        x = x.astype(self.dtype)

        causal = functools.partial(attention, bias=jnp.where(jnp.tri(length, dtype=bool), 0, -jnp.inf))
        for index in range(sizes.depth):
            x = PreNormBlock(sizes, _ACTIVATIONS[config.activation], self.dtype, name=f"block_{index}")(
                x, causal
            )

        end_token = sizes.vocabulary - 1 if config.end_token is None else config.end_token
        pooled = x[jnp.arange(len(x)), jnp.argmax(ids == end_token, axis=1)]
        pooled = LayerNorm(sizes.epsilon, name="final_norm")(pooled)
        return AdaptedDense(config.embedding_width, use_bias=False, dtype=self.dtype, name="projection")(
            pooled
        )


class BertTextTower(nn.Module):
    """BiomedCLIP's: BERT's first token through a two-layer projection."""

    config: ClipConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(self, ids: Int[Array, "b l"], mask: Bool[Array, "b l"] | None) -> Float[Array, "b e"]:
        config = self.config
        dense = functools.partial(AdaptedDense, use_bias=False, dtype=self.dtype)
        pooled = Bert(config.text, self.dtype, name="bert")(ids, mask)[:, 0]
        hidden = dense((config.text.width + config.embedding_width) // 2, name="hidden")(pooled)
        return dense(config.embedding_width, name="projection")(gelu(hidden))
