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

from l3seg_jax.config import L3SegConfig, PlainVitConfig
from l3seg_jax.decoder import Decoder
from l3seg_jax.own_encoder import feature_maps
from l3seg_jax.pyramid import FeaturePyramid
from l3seg_jax.swin import Swin
from l3seg_jax.vit import PlainVit
from medseg_nn import Adapter, Bert, resize_bilinear, trainable_mask
from medseg_nn.kernels import Backends, backend_for
from medseg_nn.masks import Tree
from medseg_nn.resize import resize_channels_last


class L3Seg(nn.Module):
    """Normalised images and tokenised prompts to float32 logits at the images' size.

    Parameters sit under `vision`, `text` and `decoder`, and under `pyramid` if the image encoder gives one
    map. The text encoder is frozen, so `encode_text` can run once per prompt and `segment` once per step;
    that in turn is `encode_image` and `decode`.
    With `train`, make `batch_stats` mutable. `backend` names the kernels for `l3` and `window_attention`.

    `encoder` takes the place of `config.vision`: any module from images alone to one channel-last feature
    map or a sequence of them, finest first, each half the size of the one before. Its `batch_stats` stay
    fixed. It is used as it is, so it brings its own adapters, precision and rematerialisation.
    """

    config: L3SegConfig
    dtype: DTypeLike = jnp.float32
    backend: Backends = "portable"
    encoder: nn.Module | None = None

    def setup(self) -> None:
        config = self.config
        adapter = config.adapter and dataclasses.replace(
            config.adapter, backend=backend_for("l3", self.backend)
        )
        self.vision = self._image_encoder(adapter)
        self.pyramid = FeaturePyramid(config.pyramid_width, self.dtype)
        self.text = Bert(config.text, self.dtype)
        self.decoder = Decoder(adapter, self.dtype, config.dropout)

    @nn.nowrap
    def _image_encoder(self, adapter: Adapter | None) -> nn.Module:
        config = self.config
        if self.encoder is not None:
            if not isinstance(self.encoder, nn.Module):
                raise ValueError(f"The encoder must be an instance of a Linen module, not {self.encoder!r}.")
            if config.stochastic_depth:
                raise ValueError("stochastic_depth cannot reach the blocks of your own encoder. Set it to 0.")
            return self.encoder.unbind()[0]  # Flax bound it under the field's name, which is not `vision`.
        if isinstance(config.vision, PlainVitConfig):
            return PlainVit(config.vision, adapter, self.dtype, config.remat, config.stochastic_depth)
        windows = backend_for("window_attention", self.backend)
        return Swin(config.vision, adapter, self.dtype, config.remat, windows, config.stochastic_depth)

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
        return self.decode(self.encode_image(images, train=train), text, mask, size=size, train=train)

    def encode_image(
        self, images: Float[Array, "b h w 3"], *, train: bool = False
    ) -> tuple[Float[Array, "b _y _x _c"], ...]:
        chex.assert_shape(images, (None, None, None, 3), custom_message="Images are channel-last RGB.")
        vision = self.config.vision
        if self.encoder is not None:
            maps = feature_maps(self.vision, images)
            return maps if len(maps) > 1 else self.pyramid(maps[0])
        if isinstance(vision, PlainVitConfig):
            return self.pyramid(self.vision(_to_whole_patches(images, vision.patch), train=train))
        return self.vision(images, train=train).stages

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
        """True at the parameters that the configuration's `projection` trains, and throughout any pyramid."""
        optional = ["pyramid", "vision"] if self.config.projection == "dense" else ["pyramid"]
        return trainable_mask(
            params, also=["decoder/*", *(f"{name}/*" for name in optional if name in params)]
        )


def _to_whole_patches(images: Float[Array, "b h w 3"], patch: int) -> Float[Array, "b y x 3"]:
    """A ViT would ignore a ragged edge, and its features would then lie askew of the mask."""
    _, height, width, _ = images.shape
    size = (height + -height % patch, width + -width % patch)
    return images if size == (height, width) else resize_channels_last(images, size)
