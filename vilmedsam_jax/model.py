"""Simple-ViLMedSAM, from an image and its attribution map onwards."""

from typing import Any

import chex
import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from medseg_nn import resize_bilinear, trainable_mask
from medseg_nn.kernels import Backends, backend_for
from medseg_nn.masks import Tree
from vilmedsam_jax.config import ViLMedSAMConfig
from vilmedsam_jax.decoder import Decoder
from vilmedsam_jax.refinement import refine_by_affinity
from vilmedsam_jax.sam import SamEncoder


class ViLMedSAM(nn.Module):
    """Normalised, padded images and their maps, from 0 to 255, to float32 logits at the images' size.

    Parameters sit under `sam` and `decoder`. CLIP is frozen and apart: see `m2ib`. `encode_image` can run
    once for an image and `decode` once for each word. With `train`, make `batch_stats` mutable.
    `backend` names the kernels for `window_attention`, `global_attention` and `cross_attention`.
    """

    config: ViLMedSAMConfig
    dtype: DTypeLike = jnp.float32
    backend: Backends = "portable"

    def setup(self) -> None:
        config = self.config
        self.sam = SamEncoder(
            config.sam, config.adapter, self.dtype, config.remat, self.backend, config.stochastic_depth
        )
        backend = backend_for("cross_attention", self.backend)
        self.decoder = Decoder(config.decoder, config.interaction, self.dtype, backend, config.dropout)

    def __call__(
        self,
        images: Float[Array, "b s s 3"],
        maps: Float[Array, "b g g"] | None = None,
        *,
        train: bool = False,
    ) -> Float[Array, "b s s"]:
        return self.decode(self.encode_image(images, train=train), maps, train=train)

    def encode_image(
        self, images: Float[Array, "b s s 3"], *, train: bool = False
    ) -> Float[Array, "b g g c"]:
        size = self.config.image_size
        chex.assert_shape(images, (None, size, size, 3), custom_message="Images are channel-last RGB.")
        return self.sam(images, train=train)

    def decode(
        self,
        features: Float[Array, "b g g c"],
        maps: Float[Array, "b g g"] | None = None,
        *,
        train: bool = False,
    ) -> Float[Array, "b s s"]:
        if not self.config.prompter:
            maps = refined = jnp.zeros(features.shape[:-1])
        elif maps is None:
            raise ValueError("This model has a prompter: pass each image's attribution map.")
        else:
            chex.assert_shape(maps, features.shape[:-1], custom_message="Maps have one value for each patch.")
            refined = refine_by_affinity(features, maps)
        logits = self.decoder(features, maps, refined, train=train)
        return resize_bilinear(logits, (self.config.image_size, self.config.image_size))

    @nn.nowrap
    def trainable_mask(self, params: Tree) -> dict[str, Any]:
        """True at the LoRA factors and throughout the decoder."""
        return trainable_mask(params, also=["decoder/*"])
