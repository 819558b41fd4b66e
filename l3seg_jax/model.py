"""The whole of L³Seg."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from l3seg_jax.config import L3SegConfig
from l3seg_jax.decoder import Decoder
from l3seg_jax.swin import Swin
from medseg_nn import Bert, resize_bilinear, trainable_mask
from medseg_nn.kernels import Backends, backend_for
from medseg_nn.masks import Tree


class L3Seg(nn.Module):
    """Normalised images and tokenised prompts to float32 logits at the images' size.

    Parameters sit under `vision`, `text` and `decoder`. The text encoder is frozen, so `encode_text` can
    run once per prompt and `segment` once per step; that in turn is `encode_image` and `decode`.
    With `train`, make `batch_stats` mutable. `backend` names the kernels for `l3` and `window_attention`.
    """

    config: L3SegConfig
    dtype: DTypeLike = jnp.float32
    backend: Backends = "portable"

    def setup(self) -> None:
        config, windows = self.config, backend_for("window_attention", self.backend)
        adapter = config.adapter and dataclasses.replace(
            config.adapter, backend=backend_for("l3", self.backend)
        )
        self.vision = Swin(config.vision, adapter, self.dtype, config.remat, windows)
        self.text = Bert(config.text, self.dtype)
        self.decoder = Decoder(adapter, self.dtype)

    def __call__(
        self,
        images: Float[Array, "b h w 3"],
        ids: Int[Array, "b l"],
        mask: Bool[Array, "b l"] | None = None,
        *,
        train: bool = False,
    ) -> Float[Array, "b h w"]:
        text = self.encode_text(ids, mask) if self.config.fusion else None
        return self.segment(images, text, mask, train=train)

    def encode_text(
        self, ids: Int[Array, "b l"], mask: Bool[Array, "b l"] | None = None
    ) -> Float[Array, "b l e"]:
        return jax.lax.stop_gradient(self.text(ids, mask))

    def segment(
        self,
        images: Float[Array, "b h w 3"],
        text: Float[Array, "b l e"] | None = None,
        mask: Bool[Array, "b l"] | None = None,
        *,
        train: bool = False,
    ) -> Float[Array, "b h w"]:
        size = (images.shape[1], images.shape[2])
        return self.decode(self.encode_image(images), text, mask, size=size, train=train)

    def encode_image(self, images: Float[Array, "b h w 3"]) -> tuple[Float[Array, "b _y _x _c"], ...]:
        chex.assert_shape(images, (None, None, None, 3), custom_message="Images are channel-last RGB.")
        return self.vision(images).stages

    def decode(
        self,
        stages: Sequence[Float[Array, "b _y _x _c"]],
        text: Float[Array, "b l e"] | None = None,
        mask: Bool[Array, "b l"] | None = None,
        *,
        size: tuple[int, int],
        train: bool = False,
    ) -> Float[Array, "b h w"]:
        if self.config.fusion and text is None:
            raise ValueError("This model fuses text: pass the result of `encode_text`.")
        logits = self.decoder(stages, text if self.config.fusion else None, mask, train=train)
        return resize_bilinear(logits, size)

    @nn.nowrap
    def trainable_mask(self, params: Tree) -> dict[str, Any]:
        """True at the parameters that the configuration's `projection` trains."""
        encoder = ["vision/*"] if self.config.projection == "dense" else []
        return trainable_mask(params, also=["decoder/*", *encoder])
