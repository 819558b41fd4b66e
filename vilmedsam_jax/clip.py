"""CLIP, in OpenAI's architecture or BiomedCLIP's."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from vilmedsam_jax.clip_towers import BertTextTower, CausalTextTower, VisionTower
from vilmedsam_jax.config import ClipConfig


class Clip(nn.Module):
    """Normalised images and token ids to embeddings in one space, which are not scaled to unit length.

    Ids are padded on the right, and `mask` is False at the padding. Layers count from 0.
    """

    config: ClipConfig
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        self.vision = VisionTower(self.config, self.dtype)
        self.text = {"biomed": BertTextTower, "openai": CausalTextTower}[self.config.kind](
            self.config, self.dtype
        )

    def __call__(
        self, images: Float[Array, "b s s 3"], ids: Int[Array, "t l"], mask: Bool[Array, "t l"] | None = None
    ) -> tuple[Float[Array, "b e"], Float[Array, "t e"]]:
        return self.encode_image(images), self.encode_text(ids, mask)

    def encode_text(
        self, ids: Int[Array, "t l"], mask: Bool[Array, "t l"] | None = None
    ) -> Float[Array, "t e"]:
        return self.text(ids, mask)

    def encode_image(self, images: Float[Array, "b s s 3"]) -> Float[Array, "b e"]:
        return self.vision(images)

    def features_at(self, images: Float[Array, "b s s 3"], layer: int) -> Float[Array, "b n c"]:
        """The output of vision block `layer`."""
        return self.vision.until(images, layer)

    def encode_features(self, features: Float[Array, "b n c"], layer: int) -> Float[Array, "b e"]:
        """The image embedding, from the output of vision block `layer`."""
        return self.vision.after(features, layer)

    def mean_attention(self, images: Float[Array, "b s s 3"]) -> list[Float[Array, "b n n"]]:
        """Each vision block's attention, averaged over its heads."""
        return self.vision.mean_attention(images)
